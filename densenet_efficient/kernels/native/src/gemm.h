// The matrix-product micro-kernel for vectors that run along positions.
#pragma once

#include <array>

#include "simd.h"

// The block of sums held in registers: kRows rows of kCols vectors.
constexpr int kRows = 6, kCols = kRegisters / 8;
constexpr uint64_t kAllLanes = ~uint64_t(0);

// Memory that the caller will need next, fetched a little at each step of a product.
struct Ahead {
  uintptr_t address = 0;  // an integer, since it may run past the end of the buffer
  Index step = 0;
};

// c[row, col] (+)= sum over k of a[row, k] * b[k, col], on row-major matrices.
template <class Math>
struct Product {
  const typename Math::Word* a;
  Index a_stride;
  const typename Math::Word* b;
  Index b_stride;
  typename Math::Real* c;
  Index c_stride;
  Index depth;
  bool add;
  uint64_t columns = kAllLanes;  // a column whose bit is clear sums to zero
};

template <class Math, int Rows, int Cols>
void micro_kernel(const Product<Math>& p, Index row, Index col, Ahead& ahead) {
  using Real = typename Math::Real;
  constexpr int L = kLanes<Real>;
  const Index a_stride = p.a_stride, b_stride = p.b_stride, step = ahead.step;
  const auto *a = p.a + row * a_stride, *b = p.b + col;
  uintptr_t address = ahead.address;

  Vec<Real> sums[Rows][Cols];
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < Cols; ++v) sums[r][v] = Vec<Real>{};
  for (Index k = 0, depth = p.depth; k < depth; ++k, address += step) {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    Vec<typename Math::Word> right[Cols];
    UNROLL for (int v = 0; v < Cols; ++v) right[v] = load(b + k * b_stride + v * L);
    UNROLL for (int r = 0; r < Rows; ++r) {
      auto left = splat(a[r * a_stride + k]);
      UNROLL for (int v = 0; v < Cols; ++v) sums[r][v] = Math::madd(sums[r][v], left, right[v]);
    }
  }
  ahead.address = address;

  const Index c_stride = p.c_stride;
  Real* c = p.c + row * c_stride + col;
  if (p.columns != kAllLanes)
    UNROLL for (int v = 0; v < Cols; ++v)
      UNROLL for (int r = 0; r < Rows; ++r)
        sums[r][v] = keep_lanes<Real>(sums[r][v], p.columns >> (col + v * L));
  if (p.add)
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < Cols; ++v) sums[r][v] += load(c + r * c_stride + v * L);
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < Cols; ++v) store(c + r * c_stride + v * L, sums[r][v]);
}

template <class Math, size_t... I>
constexpr auto micro_kernels(std::index_sequence<I...>) {
  return std::array{micro_kernel<Math, I / kCols + 1, I % kCols + 1>...};
}

// The next piece of `left` items: `most` of them, but the last two share evenly, since a thin
// block cannot keep the multipliers busy.
constexpr Index next_piece(Index left, Index most) {
  return left <= most ? left : left < 2 * most ? (left + 1) / 2 : most;
}

// Spreads fetching `bytes` over products that sum `depth` words in all.
template <class Math>
Ahead fetch_during(const void* from, Index bytes, Index rows, Index cols, Index depth) {
  Index blocks = ceil_div(rows, kRows) * ceil_div(cols, kCols * kLanes<typename Math::Real>);
  return {reinterpret_cast<uintptr_t>(from), std::min<Index>(64, ceil_div(bytes, blocks * depth))};
}

// `cols` is rounded up to whole vectors.
template <class Math>
INLINE void multiply(const Product<Math>& p, Index rows, Index cols, Ahead& ahead) {
  static constexpr auto kernels = micro_kernels<Math>(std::make_index_sequence<kRows * kCols>());
  constexpr int L = kLanes<typename Math::Real>;
  for (Index v = 0, vectors = ceil_div(cols, L), width; v < vectors; v += width) {
    width = next_piece(vectors - v, kCols);
    for (Index row = 0, height; row < rows; row += height) {
      height = next_piece(rows - row, kRows);
      kernels[(height - 1) * kCols + width - 1](p, row, v * L, ahead);
    }
  }
}
