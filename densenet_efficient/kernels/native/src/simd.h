// Vectors of whatever width the compiler's flags allow, and the number formats they hold.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// The kernels that skip zeros have been timed only with these vectors.
#ifdef __AVX2__
#define SKIPS_ZEROS
#endif

#define ALWAYS __attribute__((always_inline))  // for a lambda
#define INLINE inline ALWAYS
#define UNROLL _Pragma("GCC unroll 32")

using Index = int64_t;

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T, int Bytes = kVectorBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T>
using Vec = typename VectorOf<T>::type;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
// The signed integer as wide as T: what comparing two Vec<T> gives.
template <class T>
using IntOf = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
constexpr Index floor_div(Index a, Index b) { return a < 0 ? -ceil_div(-a, b) : a / b; }

template <class To, class From>
INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
INLINE Vec<T> load(const T* from) {
  Vec<T> v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
INLINE void store(T* to, Vec<T> v) {
  std::memcpy(to, &v, sizeof v);
}

template <class T>
INLINE double sum_lanes(Vec<T> v) {
  T lanes[kLanes<T>];
  store(lanes, v);
  UNROLL for (int half = kLanes<T> / 2; half; half /= 2)
    UNROLL for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  return lanes[0];
}

// Zeroes lane i unless bit i is set. It selects rather than multiplies, so it also hides a NaN.
template <class T>
INLINE Vec<T> keep_lanes(Vec<T> v, uint64_t bits) {
  Vec<IntOf<T>> lane;
  UNROLL for (int i = 0; i < kLanes<T>; ++i) lane[i] = 1 << i;
  return (splat(IntOf<T>(bits & 0xffff)) & lane) != 0 ? v : Vec<T>{};
}

// Lane i of the result is v[from[i]], or zero where from[i] is negative.
template <class T>
INLINE Vec<T> pick_lanes(Vec<T> v, Vec<IntOf<T>> from) {
  Vec<T> picked;
#if !defined(__clang__)
  picked = __builtin_shuffle(v, from);
#else  // clang has no shuffle by a variable, and would go lane by lane
  if constexpr (sizeof(T) == 4) {
#if defined(__AVX512F__)
    picked = _mm512_permutexvar_ps(bits_as<__m512i>(from), v);
#elif defined(__AVX2__)
    picked = _mm256_permutevar8x32_ps(v, bits_as<__m256i>(from));
#elif defined(__aarch64__)
    const auto bytes = bits_as<uint8x16_t>((from & 3) * 0x04040404 + 0x03020100);
    picked = bits_as<Vec<T>>(vqtbl1q_u8(bits_as<uint8x16_t>(v), bytes));
#else
    UNROLL for (int i = 0; i < kLanes<T>; ++i) picked[i] = v[from[i] & (kLanes<T> - 1)];
#endif
  } else {
    UNROLL for (int i = 0; i < kLanes<T>; ++i) picked[i] = v[from[i] & (kLanes<T> - 1)];
  }
#endif
  return from < 0 ? Vec<T>{} : picked;
}

// The lanes of a and b, numbered on from a into b, that the constants name.
template <class T, size_t... From>
INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, From...);
#else
  return __builtin_shuffle(a, b, Vec<IntOf<T>>{IntOf<T>(From)...});
#endif
}

template <class T>
using LaneNumbers = std::make_index_sequence<kLanes<T>>;

// The first or second half of a0 b0 a1 b1 ...
template <class T, int Half, size_t... I>
INLINE Vec<T> interleave(Vec<T> a, Vec<T> b, std::index_sequence<I...>) {
  return shuffle<T, (Half * kLanes<T> / 2 + I / 2 + I % 2 * kLanes<T>)...>(a, b);
}

// The even or odd lanes of a and then b.
template <class T, int Odd, size_t... I>
INLINE Vec<T> alternate(Vec<T> a, Vec<T> b, std::index_sequence<I...>) {
  return shuffle<T, (2 * I + Odd)...>(a, b);
}

// Transposes a square of kLanes vectors: that takes log2(kLanes) perfect shuffles.
template <class T>
INLINE void transpose(Vec<T>* rows) {
  constexpr int n = kLanes<T>;
  UNROLL for (int round = 1; round < n; round *= 2) {
    Vec<T> next[n];
    UNROLL for (int i = 0; i < n / 2; ++i) {
      next[2 * i] = interleave<T, 0>(rows[i], rows[i + n / 2], LaneNumbers<T>());
      next[2 * i + 1] = interleave<T, 1>(rows[i], rows[i + n / 2], LaneNumbers<T>());
    }
    UNROLL for (int i = 0; i < n; ++i) rows[i] = next[i];
  }
}

// bfloat16 is a storage format: it loads as float and rounds to nearest even when stored.
struct BFloat {
  uint16_t bits;
};
using BFloatVec = VectorOf<uint16_t, kVectorBytes / 2>::type;

INLINE Vec<float> load(const BFloat* from) {
  BFloatVec v;
  std::memcpy(&v, from, sizeof v);
  return bits_as<Vec<float>>(__builtin_convertvector(v, Vec<uint32_t>) << 16);
}

INLINE void store(BFloat* to, Vec<float> v) {
#ifdef __AVX512BF16__
  auto rounded = _mm512_cvtneps_pbh(v);
#else
  auto bits = bits_as<Vec<uint32_t>>(v);
  bits = v == v ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : splat(0x7fc0u);
  auto rounded = __builtin_convertvector(bits, BFloatVec);
#endif
  std::memcpy(to, &rounded, sizeof rounded);
}

// The type in which values stored as S are computed and summed.
template <class S>
using RealOf = std::conditional_t<std::is_same_v<S, double>, double, float>;

// How a matrix product multiplies. Its operands are Words, each holding kPack values that are
// neighbours along the summed axis.
template <class R>
struct Fma {
  using Real = R;
  using Word = R;
  static constexpr int kPack = 1;
  static INLINE Vec<Word> pack(const Vec<Real>* v) { return v[0]; }
  static INLINE Vec<Real> madd(Vec<Real> sum, Vec<Word> a, Vec<Word> b) { return sum + a * b; }
};

#ifdef __AVX512BF16__
struct BFloatDot {
  using Real = float;
  using Word = uint32_t;
  static constexpr int kPack = 2;
  static INLINE Vec<Word> pack(const Vec<Real>* v) {
    Vec<uint16_t> order;
    UNROLL for (int i = 0; i < 32; ++i) order[i] = i / 2 + i % 2 * 16;
    __m512i halves = bits_as<__m512i>(_mm512_cvtne2ps_pbh(v[1], v[0]));
    return bits_as<Vec<Word>>(_mm512_permutexvar_epi16(bits_as<__m512i>(order), halves));
  }
  static INLINE Vec<Real> madd(Vec<Real> sum, Vec<Word> a, Vec<Word> b) {
    return _mm512_dpbf16_ps(sum, bits_as<__m512bh>(a), bits_as<__m512bh>(b));
  }
};
template <class S>
using MathOf = std::conditional_t<std::is_same_v<S, BFloat>, BFloatDot, Fma<RealOf<S>>>;
#else
template <class S>
using MathOf = Fma<RealOf<S>>;
#endif
