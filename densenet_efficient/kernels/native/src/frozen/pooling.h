// An average or a maximum over windows. A window of one cell leaves just the norm and activation.
#pragma once

#include "stage.h"

namespace frozen {

template <class R>
class Pooling {
  static constexpr int L = kLanes<R>;

 public:
  Pooling(const Stage& stage, const Map<R>& x, const Map<R>& out, Index threads)
      : stage(stage), x(x), out(out),
        cut(threads, out.grid.positions(), 1, 64, ceil_div(stage.inputs, L), stage.inputs) {}

  Index tasks() const { return cut.tasks(); }

  void run(Index task, R*) const {
    const Range rows = cut.rows_of(task), vectors = cut.columns_of(task);
    Cursor cursor(out.grid, rows.begin);
    for (Index row = rows.begin; row < rows.end; ++row, cursor.advance()) {
      Range window[3];
      for (int axis = 0; axis < 3; ++axis) {
        const Index first = cursor.at[axis] * stage.stride[axis] - stage.padding[axis];
        window[axis] = {std::max<Index>(first, 0),
                        std::min(first + stage.size[axis], x.grid.size[axis])};
      }
      Index v = vectors.begin;
      for (; v + 4 <= vectors.end; v += 4) reduce<4>(cursor.image, window, v * L, out.at(row));
      for (; v < vectors.end; ++v) reduce<1>(cursor.image, window, v * L, out.at(row));
    }
  }

 private:
  template <int N>
  INLINE void reduce(Index image, const Range* window, Index c, R* to) const {
    const bool maximum = stage.kind == Stage::kMaximum;
    Vec<R> result[N];
    UNROLL for (int i = 0; i < N; ++i) result[i] = splat<R>(maximum ? -INFINITY : 0);
    for (Index z = window[0].begin; z < window[0].end; ++z)
      for (Index y = window[1].begin; y < window[1].end; ++y)
        for (Index w = window[2].begin; w < window[2].end; ++w) {
          const R* from = x.at(x.grid.position(image, z, y, w)) + c;
          UNROLL for (int i = 0; i < N; ++i) {
            Vec<R> v = load(from + i * L);
            if (stage.scale) prepare<R, 1>(stage, c + i * L, &v);
            // As in torch, NaN beats everything.
            result[i] = !maximum ? result[i] + v : v != v ? v : v > result[i] ? v : result[i];
          }
        }
    const R weight = maximum ? 1 : R(1) / (stage.size[0] * stage.size[1] * stage.size[2]);
    UNROLL for (int i = 0; i < N; ++i) store(to + c + i * L, result[i] * weight);
  }

  const Stage& stage;
  const Map<R> x, out;
  const Cut cut;
};

}  // namespace frozen
