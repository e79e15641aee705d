// One stage of a frozen network, and the feature maps that it reads and writes.
//
// Unlike a block's buffers these maps are [positions][channels]. With nothing to measure and
// weights packed ahead, vectors can run along channels, and a single small image fills them.
#pragma once

#include "../activation.h"
#include "../layout.h"

namespace frozen {

// ABI. Where a map lies: in which of two buffers, and how many values apart its positions are.
// A stride leaves room for whole vectors, which may spoil channels that are yet to be written.
struct Slot {
  Index buffer, stride, first_channel;
};

// ABI. out = after(operation(before(scale * x + shift)) + bias). Vectors are padded to whole ones.
struct Stage {
  enum Kind : Index { kDirect, kWinograd, kAverage, kMaximum, kSkipping };
  Index kind, inputs, outputs, size[3], stride[3], padding[3], dilation[3];
  Slot source, target;
  const void *scale, *shift;  // null if the input is taken as it is
  const void *weights, *bias;
  Activation before, after;

  Grid result(Grid grid) const {
    for (int axis = 0; axis < 3; ++axis) {
      const Index span = (size[axis] - 1) * dilation[axis] + 1;
      grid.size[axis] = (grid.size[axis] + 2 * padding[axis] - span) / stride[axis] + 1;
    }
    return grid;
  }
};

template <class R>
struct Map {
  R* data;
  Index stride;
  Grid grid;

  R* at(Index position) const { return data + position * stride; }
  bool has(int axis, Index at) const { return uint64_t(at) < uint64_t(grid.size[axis]); }
};

template <class R, int N>
INLINE void activate(const Activation& activation, Vec<R>* y) {
  if (activation.kind == Activation::kRelu) return activation.apply<R, true, N>(y);
  if (activation.kind == Activation::kNone) return;
  Vec<R> copy[N];  // so that `y` can stay in registers on the other paths
  UNROLL for (int i = 0; i < N; ++i) copy[i] = y[i];
  activation.apply<R, false, N>(copy);
  UNROLL for (int i = 0; i < N; ++i) y[i] = copy[i];
}

// Takes N vectors of the same channels through the stage's norm and first activation.
template <class R, int N>
INLINE void prepare(const Stage& stage, Index channel, Vec<R>* y) {
  const Vec<R> scale = load(static_cast<const R*>(stage.scale) + channel);
  const Vec<R> shift = load(static_cast<const R*>(stage.shift) + channel);
  UNROLL for (int i = 0; i < N; ++i) y[i] = y[i] * scale + shift;
  activate<R, N>(stage.before, y);
}

// Rows by columns of work, cut into tasks: as many for each of `threads`, where there is enough.
struct Cut {
  Index rows, columns, row_parts, column_parts;

  // Columns repeat work on the rows, so they are cut only to keep a task `least_rows` high.
  Cut(Index threads, Index rows, Index least_rows, Index most_rows, Index columns, Index most_columns)
      : rows(rows), columns(columns) {
    column_parts = std::min(columns, ceil_div(threads, std::max<Index>(rows / least_rows, 1)));
    column_parts = std::max(column_parts, ceil_div(columns, most_columns));
    row_parts = std::min(rows, round_up(ceil_div(rows, most_rows), ceil_div(threads, column_parts)));
  }

  Index tasks() const { return row_parts * column_parts; }
  Range rows_of(Index task) const { return share(rows, row_parts, task % row_parts); }
  Range columns_of(Index task) const { return share(columns, column_parts, task / row_parts); }
};

}  // namespace frozen
