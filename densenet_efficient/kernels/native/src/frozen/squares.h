// A 3x3 convolution by ../squares.h. Taps along a volume's first axis lengthen the sum.
#pragma once

#include "../squares.h"
#include "product.h"

namespace frozen {

template <class R>
class Squares {
  static constexpr int L = kLanes<R>;
  static constexpr Index kRows = 12, kPanels = 4;
  static constexpr Index kPlane = odd_lines(kRows * kStagedStride);
  static constexpr Index kSums = odd_lines(kRows * kPanels * kCols * L);

 public:
  static constexpr Index kScratch = 16 * (kPlane + kSums);

  Squares(const Stage& stage, const Map<R>& x, const Map<R>& out, Index threads)
      : stage(stage), x(x), out(out), weights(stage),
        squares{out.grid.batch,
                {out.grid.size[0], ceil_div(out.grid.size[1], 2), ceil_div(out.grid.size[2], 2)}},
        cut(threads, squares.positions(), 8, kRows, weights.panels, kPanels) {}

  Index tasks() const { return cut.tasks(); }

  void run(Index task, R* staged) const {
    const Range rows = cut.rows_of(task), panels = cut.columns_of(task);
    const Range mine = weights.outputs(panels);
    const Index plane_stride = odd_lines(rows.size() * mine.size());
    R* sums = staged + 16 * kPlane;
    for (Index first = 0; first < weights.depth; first += weights.chunk_depth) {
      const Range chunk = weights.chunk(first);
      Weights<R>::each_run(chunk, stage.inputs, [&](Index z, Range channels, Index column) {
        Cursor cursor(squares, rows.begin);
        for (Index row = 0; row < rows.size(); ++row, cursor.advance())
          spread(cursor, z, channels, staged + row * kStagedStride + column);
      });
      for (Index panel = panels.begin; panel < panels.end; ++panel) {
        const Range outputs = weights.outputs({panel, panel + 1});
        for (Index plane = 0; plane < 16; ++plane) {
          const R* own =
              static_cast<const R*>(stage.weights) + weights.offset(chunk, plane, outputs.begin);
          R* c = sums + plane * plane_stride + (outputs.begin - mine.begin);
          multiply_panel<R>({staged + plane * kPlane, own, chunk.size(), first ? c : nullptr,
                             mine.size(), c, mine.size(), false, {}},
                            rows.size(), outputs.size(),
                            plane < 15 ? own + chunk.size() * weights.vectors * L : own, [](Range) {});
        }
      }
    }
    Cursor cursor(squares, rows.begin);
    for (Index row = 0; row < rows.size(); ++row, cursor.advance())
      collect(cursor, mine, sums + row * mine.size(), plane_stride);
  }

 private:
  // Turns a square's 4x4 inputs, at one tap of the first axis, into a row of each plane.
  void spread(const Cursor& square, Index tap, Range channels, R* to) const {
    const Index z = square.at[0] + tap * stage.dilation[0] - stage.padding[0];
    const Index top = 2 * square.at[1] - 1, left = 2 * square.at[2] - 1;
    const Index* size = x.grid.size;
    const Patch<R> patch{x.data, x.grid.position(square.image, z, top, left) * x.stride, x.stride,
                         size[2] * x.stride,
                         x.has(0, z) ? cells_inside(top, left, size[1], size[2]) : 0};
    if (!stage.scale) return spread_square(patch, channels, to, kPlane);
    spread_rows(channels, to, kPlane, [&](int i, Index c, Vec<R>* y) ALWAYS {
      UNROLL for (int j = 0; j < 4; ++j) y[j] = patch.has(i, j) ? patch.at(i, j, c) : Vec<R>{};
      prepare<R, 4>(stage, c, y);
      UNROLL for (int j = 0; j < 4; ++j) y[j] = patch.has(i, j) ? y[j] : Vec<R>{};
    });
  }

  // Turns a row of each plane's sums into the square's outputs.
  void collect(const Cursor& square, Range outputs, const R* sums, Index plane_stride) const {
    const Index top = 2 * square.at[1], left = 2 * square.at[2];
    R* to = out.at(out.grid.position(square.image, square.at[0], top, left));
    const Index across = out.stride, down = out.grid.size[2] * across;
    const bool wide = out.has(2, left + 1), tall = out.has(1, top + 1);
    for (Index o = outputs.begin; o < outputs.end; o += L, sums += L) {
      Vec<R> y[4];
      collect_square<R>(sums, plane_stride, y);
      UNROLL for (int i = 0; i < 4; ++i) y[i] += load(static_cast<const R*>(stage.bias) + o);
      activate<R, 4>(stage.after, y);
      store(to + o, y[0]);
      if (wide) store(to + across + o, y[1]);
      if (tall) store(to + down + o, y[2]);
      if (wide && tall) store(to + down + across + o, y[3]);
    }
  }

  const Stage& stage;
  const Map<R> x, out;
  const Weights<R> weights;
  const Grid squares;
  const Cut cut;
};

}  // namespace frozen
