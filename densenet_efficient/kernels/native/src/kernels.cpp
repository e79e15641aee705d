// The library's entry points. Each returns 0, or the bytes of scratch it must be called again with.
#ifdef __linux__
#include <sys/mman.h>
#endif
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "buffers.h"
#include "conv_backward.h"
#include "conv_forward.h"
#include "pool.h"
#include "stem.h"

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport) Index
#else
#define EXPORT extern "C" __attribute__((visibility("default"))) Index
#endif

// Returns the expression with S as the job's storage type, numbered as in ../abi.py.
#define FOR_DTYPE(...)                                       \
  auto typed = [&](auto value) {                             \
    using S = decltype(value);                               \
    return __VA_ARGS__;                                      \
  };                                                         \
  return job.dtype == 0 ? typed(float{}) : job.dtype == 1 ? typed(double{}) : typed(BFloat{})

// The same for a kernel that multiplies by weights. Only float64 keeps its denormals.
#define FLUSHING(...)                      \
  const Flushing flushing(job.dtype != 1); \
  FOR_DTYPE(__VA_ARGS__)

// How many of the builds listed in ../abi.py, after the first, this processor can run.
// It asks the processor itself, since __builtin_cpu_supports needs a runtime that Windows lacks.
EXPORT de_cpu_level() {
#ifdef __x86_64__
  unsigned a, b, c, d, saved;
  auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_FMA | bit_OSXSAVE | bit_AVX)) return 0;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));  // the registers that the system saves
  if (!has(saved, 0x6) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2 | bit_BMI)) return 0;
  if (!has(saved, 0xe0) || !has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL))
    return 1;
  return a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has(a, 1 << 5) ? 3 : 2;
#else
  return 0;
#endif
}

// Multiply-adds alone, for the benchmark to time. Unlike the rest it returns the FLOPs it did.
// `values` has 1024 floats for each thread, so that the compiler cannot know the sums.
EXPORT de_multiply_add(const Job& job, float* values, Index rounds) {
  constexpr int kSums = kRows * kCols, L = kLanes<float>;
  in_parallel(job.threads, job.threads.count, [&](Index thread) {
    float* mine = values + thread * 1024;
    Vec<float> factor = load(mine + kSums * L), sums[kSums];
    UNROLL for (int i = 0; i < kSums; ++i) sums[i] = load(mine + i * L);
    for (Index round = 0; round < rounds; ++round)
      UNROLL for (int i = 0; i < kSums; ++i) sums[i] = sums[i] * factor + factor;
    UNROLL for (int i = 0; i < kSums; ++i) store(mine + i * L, sums[i]);
  });
  return job.threads.count * rounds * kSums * L * 2;
}

// A large buffer is often fresh from the system, and faulting it in 4 KiB at a time costs about a
// quarter of a training step. This is only a hint, and concerns only that buffer.
EXPORT de_prefer_huge_pages(const Job&, [[maybe_unused]] Index address,
                            [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr Index kHuge = 2 << 20;
  const Index first = round_up(address, kHuge), last = (address + bytes) / kHuge * kHuge;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
  return 0;
}

// `wide` says that the buffer holds RealOf<S>, as gradients do.
EXPORT de_load(const Job& job, const Strided& from, const View& to, Index wide) {
  FOR_DTYPE(wide ? copy<true, S, RealOf<S>>(job, from, to) : copy<true, S, S>(job, from, to));
}

EXPORT de_store(const Job& job, const View& from, const Strided& to, Index wide) {
  FOR_DTYPE(wide ? copy<false, S, RealOf<S>>(job, to, from) : copy<false, S, S>(job, to, from));
}

EXPORT de_statistics(const Job& job, const View& x, void* mean, void* var) {
  FOR_DTYPE(statistics<S>(job, x, mean, var));
}

EXPORT de_finish(const Job& job, const Pending& grad) { FOR_DTYPE(finish<S>(job, grad)); }

EXPORT de_conv(const Job& job, const View& x, const Norm& norm, const Filter& filter,
               const View& out, void* mean, void* var) {
  FLUSHING(conv_forward<S>(job, x, norm, filter, out, mean, var));
}

EXPORT de_conv_backward(const Job& job, const Norm& norm, const Filter& filter, const Pending& grad,
                        const Pending& into, Index add, void* filter_grad,
                        const NormGrads& norm_grads) {
  FLUSHING(conv_backward<S>(job, norm, filter, grad, into, add, filter_grad, norm_grads));
}

EXPORT de_pool(const Job& job, const View& x, const Norm& norm, const Window& window,
               const View& out) {
  FLUSHING(Pool<S>(job, window, x).forward(norm, out));
}

EXPORT de_pool_backward(const Job& job, const Norm& norm, const Window& window, const View& grad,
                        const Pending& into, const NormGrads& norm_grads) {
  FLUSHING(Pool<S>(job, window, into.values).backward(norm, grad, into, norm_grads));
}

// An address that becomes a pointer of the type that its reader asks for.
struct Untyped {
  const void* address;
  template <class T>
  operator T*() const {
    return static_cast<T*>(const_cast<void*>(address));
  }
};

// The stem's maps hold RealOf<S>.
EXPORT de_stem_conv(const Job& job, const StemInput& x, Untyped weights, Untyped bias, Untyped out,
                    Untyped mean, Untyped var) {
  FLUSHING(StemConv<RealOf<S>>(job, x).forward(weights, bias, out, mean, var));
}

EXPORT de_stem_filter_grad(const Job& job, const StemInput& x, Untyped grad, Untyped out) {
  FLUSHING(StemConv<RealOf<S>>(job, x).filter_grad(grad, out));
}

EXPORT de_stem_pool(const Job& job, Untyped x, const Norm& norm, const Window& window, Untyped out) {
  FLUSHING(StemPool<RealOf<S>>(job, norm, window).forward(x, out));
}

EXPORT de_stem_pool_backward(const Job& job, Untyped x, const Norm& norm, const Window& window,
                             Untyped grad, Untyped winners, const NormGrads& norm_grads) {
  FLUSHING(StemPool<RealOf<S>>(job, norm, window).backward(x, grad, winners, norm_grads));
}

// The kernels of `freeze` and of densenet_efficient.nn, which define their own entry points.
#include "frozen/program.h"
#include "layer_norm.h"
#include "lstm.h"
#include "normalize.h"
