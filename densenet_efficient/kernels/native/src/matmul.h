// Products of whole float or double matrices, on gemm.h's micro-kernel.
#pragma once

#include "rows.h"

// ABI. One of the strides is 1.
struct Matrix {
  void* data;
  Index rows, cols, row_stride, col_stride;
};

// Copies part of a matrix to row-major storage, padding each row with zeros to whole vectors.
template <class R>
FLATTEN void pack(const Matrix& m, Range rows, Range cols, R* to, Index stride) {
  constexpr int L = kLanes<R>;
  const R* from = static_cast<const R*>(m.data);
  if (m.col_stride == 1) {
    for (Index row = rows.begin; row < rows.end; ++row, to += stride)
      along<R>(cols, [&](auto lanes) {
        store(to + (lanes.at - cols.begin), lanes.get(from + row * m.row_stride));
      });
    return;
  }
  for (Index col = cols.begin; col < cols.end; col += L, to += L)
    along<R>(rows, [&](auto lanes) {
      Vec<R> square[L] = {};
      for (Index i = 0; i < L && col + i < cols.end; ++i)
        square[i] = lanes.get(from + (col + i) * m.col_stride);
      transpose<R>(square);
      for (Index i = 0; i < lanes.count; ++i)
        store(to + (lanes.at - rows.begin + i) * stride, square[i]);
    });
}

// The right-hand side of products, packed once into panels as wide as the micro-kernel. Every
// thread of a team calls each method, which is one phase.
template <class R>
class Panels {
 public:
  Panels(Arena& arena, const Matrix& b)
      : b_(b),
        count_(ceil_div(b.cols, kWidth)),
        packed_(arena.take<R>(count_ * b.rows * kWidth)),
        tiles_(arena.take_private<R>(kHeight * kWidth)) {}

  void fill(Team& team) const {
    team.each_small(count_, [&](Index panel) {
      pack(b_, {0, b_.rows}, columns(panel), packed_ + panel * b_.rows * kWidth, kWidth);
    });
  }

  // c (+)= a * b, for row-major a and c.
  __attribute__((noinline)) void apply(Team& team, const R* a, Index a_stride, Index rows, R* c,
                                       Index c_stride, bool add) const {
    const Index enough = std::min(ceil_div(team.size(), count_), ceil_div(rows, kRows));
    const Index blocks = std::max(ceil_div(rows, kHeight), enough), depth = b_.rows;
    R* tile = tiles_.mine();
    team.each_small(blocks * count_, [&](Index task) {
      const Range block = share(rows, blocks, task / count_), cols = columns(task % count_);
      const R* panel = packed_ + task % count_ * depth * kWidth;
      for (Index k = 0, run; k < depth; k += run) {
        run = next_piece(depth - k, kDepth);
        Ahead ahead = fetch_during<Fma<R>>(panel + (k + run) * kWidth, run * kWidth * sizeof(R),
                                           block.size(), cols.size(), run);
        multiply<Fma<R>>({a + block.begin * a_stride + k, a_stride, panel + k * kWidth, kWidth,
                          tile, kWidth, run, k > 0},
                         block.size(), cols.size(), ahead);
      }
      // The micro-kernel writes whole vectors, which the rows of c need not hold.
      for (Index i = 0; i < block.size(); ++i) {
        R* out = c + (block.begin + i) * c_stride + cols.begin;
        along<R>({0, cols.size()}, [&](auto lanes) {
          Vec<R> sum = load(tile + i * kWidth + lanes.at);
          lanes.put(out, add ? sum + lanes.get(out) : sum);
        });
      }
    });
  }

 private:
  static constexpr Index kWidth = kCols * kLanes<R>, kHeight = 8 * kRows, kDepth = 256;

  Range columns(Index panel) const {
    return {panel * kWidth, std::min((panel + 1) * kWidth, b_.cols)};
  }

  const Matrix b_;
  const Index count_;
  R* const packed_;
  const Arena::Private<R> tiles_;
};

template <class R>
Index matmul(const Job& job, const Matrix& a, const Matrix& b, const Matrix& c, bool add) {
  constexpr Index kBand = 4 * kLanes<R>;
  const bool turn = a.col_stride != 1;
  const Index stride = turn ? odd_lines(a.cols) : a.row_stride;
  Arena arena(job);
  const Panels<R> panels(arena, b);
  R* left = turn ? arena.take<R>(a.rows * stride) : static_cast<R*>(a.data);
  if (arena.lacking()) return arena.lacking();

  Team::run(job.threads, [&](Team& team) {
    team.each_small(turn ? ceil_div(a.rows, kBand) : 0, [&](Index band) {
      const Index row = band * kBand;
      pack(a, {row, std::min(row + kBand, a.rows)}, {0, a.cols}, left + row * stride, stride);
    });
    panels.fill(team);
    panels.apply(team, left, stride, a.rows, static_cast<R*>(c.data), c.row_stride, add);
  });
  return 0;
}

// c (+)= a * b. No side is empty, and c is row-major.
EXPORT de_matmul(const Job& job, const Matrix& a, const Matrix& b, const Matrix& c, Index add) {
  return (job.dtype == 0 ? matmul<float> : matmul<double>)(job, a, b, c, add);
}
