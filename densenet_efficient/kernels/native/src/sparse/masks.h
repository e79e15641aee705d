// Masks of the activations that ReLU lets through, and the choice of when to skip the others.
//
// A 64-bit mask marks the nonzeros among 64 activations. For each, a kernel broadcasts the value and
// multiplies one row, held in L1, into sums held in registers. Vectors run along output channels.
// Zero times infinity is NaN, so nothing is skipped where the other factor is not finite.
#pragma once

#include "../filter.h"
#include "../norm.h"

namespace sparse {

constexpr int L = kLanes<float>;
using V = Vec<float>;

// Bit i is set if ReLU lets lane i through, as it does a NaN.
INLINE uint64_t passing(V y) {
#ifdef __AVX512F__
  return _mm512_cmp_ps_mask(y, V{}, _CMP_NLE_UQ);
#else
  return _mm256_movemask_ps(_mm256_cmp_ps(y, V{}, _CMP_NLE_UQ));
#endif
}

// These instructions return their second operand if it is NaN.
INLINE V relu(V y) {
#ifdef __AVX512F__
  return _mm512_max_ps(V{}, y);
#else
  return _mm256_max_ps(V{}, y);
#endif
}

// Whether every value that it was shown is finite.
struct Finite {
  V zeros{};
  INLINE void show(V v) { zeros += v * 0; }
  INLINE bool all() const { return !passing(zeros); }
};

// A mask taken apart ahead of time. The end of each loop over a mask is mispredicted, and the next
// loop's first product can then start at once. An empty mask stands for its first activation, a zero.
struct Bits {
  uint64_t first, rest;
  INLINE explicit Bits(uint64_t mask) : first(mask ? __builtin_ctzll(mask) : 0), rest(mask & (mask - 1)) {
    __asm__ volatile("" : "+r"(first), "+r"(rest));
  }
};

// Keeps an address in one register. Indexed loads would cost an extra micro-operation each.
INLINE const float* pinned(const float* address) {
  __asm__("" : "+r"(address));
  return address;
}

INLINE void prefetch(uintptr_t address, uint64_t bytes) {
  _Pragma("GCC unroll 4") for (uint64_t i = 0; i < bytes; i += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(address + i));
}

// The share of relu(norm(x)) that is not zero, from a fixed sample of its vectors.
template <class S>
double density(const Grid& grid, const View& x, const Norm& norm) {
  constexpr Index kSamples = 64, kScramble = 2654435761;
  Index nonzeros = 0;
  for (Index i = 0, vectors = std::max<Index>(grid.positions() / L, 1); i < kSamples; ++i) {
    const Index c = i * x.channels / kSamples, m = i * kScramble % vectors * L;
    const V y = affine_of<float>(norm, c)(load(x.row<S>(m / kTile, c) + m % kTile));
    nonzeros += __builtin_popcountll(passing(y));
  }
  return double(nonzeros) / (kSamples * L);
}

}  // namespace sparse
