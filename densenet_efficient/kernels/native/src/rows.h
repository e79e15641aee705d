// Loops over a row of any length, and the row's standardisation.
#pragma once

#include "layout.h"

#define FLATTEN __attribute__((flatten))

// One vector's worth of a row: `count` values from `at` on. Lanes past the end read as zero.
template <bool Whole>
struct Lanes {
  Index at, count;

  template <class S>
  INLINE Vec<RealOf<S>> get(const S* row) const {
    if constexpr (Whole) return load(row + at);
    S part[kVectorBytes / sizeof(S)] = {};
#ifdef __AVX512BW__
    _mm512_storeu_si512(part, _mm512_maskz_loadu_epi8(first(count * sizeof(S)), row + at));
#else
    std::memcpy(part, row + at, count * sizeof(S));
#endif
    return load(part);
  }

  template <class S>
  INLINE void put(S* row, Vec<RealOf<S>> v) const {
    if constexpr (Whole) return store(row + at, v);
    S part[kVectorBytes / sizeof(S)] = {};
    store(part, v);
#ifdef __AVX512BW__
    _mm512_mask_storeu_epi8(row + at, first(count * sizeof(S)), _mm512_loadu_si512(part));
#else
    std::memcpy(row + at, part, count * sizeof(S));
#endif
  }

  template <class R>
  INLINE void add(R* row, Vec<R> v) const {
    put(row, get(row) + v);
  }

  template <class R>
  INLINE Vec<R> only(Vec<R> v) const {
    return Whole ? v : keep_lanes<R>(v, first(count));
  }

  static INLINE uint64_t first(Index bits) { return (uint64_t(1) << bits) - 1; }
};

template <class R, class Body>
INLINE void along(Range range, Body body) {
  Index at = range.begin;
  for (; at + kLanes<R> <= range.end; at += kLanes<R>) body(Lanes<true>{at, kLanes<R>});
  if (at < range.end) body(Lanes<false>{at, range.end - at});
}

template <class R, int N>
struct Terms {
  Vec<R> of[N];
};

// The sum along a row of each of the N terms that `body` returns.
template <class R, int N, class Body>
INLINE std::array<double, N> row_sums(Index width, Body body) {
  constexpr Index kRun = 2048;  // longer sums continue in double
  std::array<double, N> totals = {};
  for (Index at = 0; at < width; at += kRun) {
    Vec<R> partial[N] = {};
    along<R>({at, std::min(at + kRun, width)}, [&](auto lanes) {
      const Terms<R, N> terms = body(lanes);
      UNROLL for (int i = 0; i < N; ++i) partial[i] += lanes.template only<R>(terms.of[i]);
    });
    UNROLL for (int i = 0; i < N; ++i) totals[i] += sum_lanes<R>(partial[i]);
  }
  return totals;
}

template <class R, int N, class Body>
INLINE std::array<R, N> means(Index width, Body body) {
  const auto totals = row_sums<R, N>(width, body);
  std::array<R, N> out;
  UNROLL for (int i = 0; i < N; ++i) out[i] = totals[i] * (1.0 / width);
  return out;
}

// Maps a row's values to zero mean and unit variance.
template <class R>
struct Standard {
  R mean, scale;
  INLINE Vec<R> operator()(Vec<R> x) const { return (x - mean) * scale; }
};

template <class S, class R = RealOf<S>>
FLATTEN Standard<R> standardise(const S* row, Index width, double eps) {
  const R pivot = means<R, 1>(width, [&](auto lanes) { return Terms<R, 1>{lanes.get(row)}; })[0];
  const auto [offset, square] = means<R, 2>(width, [&](auto lanes) {
    Vec<R> d = lanes.get(row) - pivot;
    return Terms<R, 2>{d, d * d};
  });
  return {pivot + offset, 1 / std::sqrt(std::max(square - offset * offset, R(0)) + R(eps))};
}
