// Products of staged rows with weights that were packed ahead.
#pragma once

#include "stage.h"

namespace frozen {

// The summed axis goes in chunks of at most kDepth. A staged row has room for one more vector.
constexpr Index kDepth = 128, kStagedStride = kDepth + 16;

// As many rows of sums as fit in the registers, beside a row of weights and one input.
constexpr int most_rows(int cols) { return std::min(12, (kRegisters == 32 ? 24 : 12) / cols); }

// c = start + staged * weights, and then ReLU if asked. A stride of 0 makes `start` a bias.
template <class R>
struct Block {
  const R *staged, *weights;
  Index depth;
  const R* start;  // may be null
  Index start_stride;
  R* c;
  Index c_stride;
  bool relu;
  Ahead ahead;
};

template <class R, int Rows, int Cols>
void multiply_block(Block<R>& p) {
  constexpr int L = kLanes<R>;
  const R *a = p.staged, *b = p.weights;
  uintptr_t address = p.ahead.address;
  const Index step = p.ahead.step;
  Vec<R> sums[Rows][Cols];
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < Cols; ++v) sums[r][v] = Vec<R>{};
  for (const R* end = a + p.depth; a != end; ++a, b += Cols * L, address += step) {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    Vec<R> right[Cols];
    UNROLL for (int v = 0; v < Cols; ++v) right[v] = load(b + v * L);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec<R> left = splat(a[r * kStagedStride]);
      UNROLL for (int v = 0; v < Cols; ++v) sums[r][v] += left * right[v];
    }
  }
  p.ahead.address = address;

  const Index start_stride = p.start_stride, c_stride = p.c_stride;
  if (const R* start = p.start) {
    UNROLL for (int r = 0; r < Rows; ++r, start += start_stride)
      UNROLL for (int v = 0; v < Cols; ++v) sums[r][v] += load(start + v * L);
    p.start = start;
  }
  if (p.relu)
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < Cols; ++v) sums[r][v] = sums[r][v] < 0 ? Vec<R>{} : sums[r][v];
  R* c = p.c;
  UNROLL for (int r = 0; r < Rows; ++r, c += c_stride)
    UNROLL for (int v = 0; v < Cols; ++v) store(c + v * L, sums[r][v]);
  p.c = c, p.staged += Rows * kStagedStride;
}

template <class R, size_t... I>
constexpr auto block_kernels(std::index_sequence<I...>) {
  return std::array{
      multiply_block<R, std::min<int>(I % 12 + 1, most_rows(I / 12 + 1)), I / 12 + 1>...};
}

// Weights [planes][depth][outputs], packed in the order in which a task reads them: by chunk of the
// depth, by plane, and by panel of as many outputs as the registers hold.
template <class R>
struct Weights {
  static constexpr int L = kLanes<R>;
  const Index planes, depth, vectors, panels, chunk_depth;

  explicit Weights(const Stage& stage)
      : planes(stage.kind == Stage::kWinograd ? 16 : 1),
        depth(stage.inputs * stage.size[0] * (planes > 1 ? 1 : stage.size[1] * stage.size[2])),
        vectors(ceil_div(stage.outputs, L)), panels(ceil_div(vectors, kCols)),
        chunk_depth(round_up(ceil_div(depth, ceil_div(depth, kDepth)), 16)) {}

  Index size() const { return planes * depth * vectors * L; }
  Range chunk(Index first) const { return {first, std::min(first + chunk_depth, depth)}; }
  Range outputs(Range some_panels) const {
    return {vectors * some_panels.begin / panels * L, vectors * some_panels.end / panels * L};
  }
  Index offset(Range chunk, Index plane, Index output) const {
    return (chunk.begin * planes + plane * chunk.size()) * vectors * L + output * chunk.size();
  }

  void pack(const R* from, Index outputs_given, R* to) const {
    for (Index first = 0; first < depth; first += chunk_depth)
      for (Index plane = 0; plane < planes; ++plane)
        for (Index panel = 0; panel < panels; ++panel) {
          const Range some = outputs({panel, panel + 1});
          for (Index k = first; k < chunk(first).end; ++k)
            for (Index o = some.begin; o < some.end; ++o)
              *to++ = o < outputs_given ? from[(plane * depth + k) * outputs_given + o] : 0;
        }
  }

  // Calls visit(run, items, column) for the part of each `length` items that lies in the chunk.
  template <class Visit>
  static INLINE void each_run(Range chunk, Index length, Visit visit) {
    for (Index run = chunk.begin / length; run * length < chunk.end; ++run) {
      const Index start = run * length, first = std::max(start, chunk.begin);
      visit(run, Range{first - start, std::min(length, chunk.end - start)}, first - chunk.begin);
    }
  }
};

// Multiplies `rows` staged rows by one panel, and meanwhile fetches as many weights from `next`.
// Calls between(rows) before each block of them.
template <class R, class Between>
INLINE void multiply_panel(Block<R> p, Index rows, Index outputs, const R* next, Between between) {
  static constexpr auto kernels = block_kernels<R>(std::make_index_sequence<12 * kCols>());
  static constexpr int heights[] = {0, most_rows(1), most_rows(2), most_rows(3), most_rows(4)};
  const Index cols = outputs / kLanes<R>, most = heights[cols];
  const uint32_t blocks = uint32_t(rows + most - 1) / uint32_t(most);
  p.ahead = {reinterpret_cast<uintptr_t>(next), uint32_t(outputs * sizeof(R) + blocks - 1) / blocks};
  for (Index row = 0, height; row < rows; row += height) {
    height = next_piece(rows - row, most);
    between(Range{row, row + height});
    kernels[(cols - 1) * 12 + height - 1](p);
  }
}

}  // namespace frozen
