// Any convolution, as a product with the windows of some positions laid out as rows.
#pragma once

#include "product.h"

namespace frozen {

template <class R>
class Direct {
  static constexpr int L = kLanes<R>;

 public:
  static constexpr Index kRows = 48, kScratch = kRows * kStagedStride;

  Direct(const Stage& stage, const Map<R>& x, const Map<R>& out, Index threads)
      : stage(stage), x(x), out(out), weights(stage),
        cut(threads, out.grid.positions(), 36, kRows, weights.panels, weights.panels),
        pointwise(weights.depth == stage.inputs && keeps_positions()),
        // Where positions adjoin, as in an image's three colours, a row of the window is one run.
        run_taps(x.stride == stage.inputs && stage.dilation[2] == 1 ? stage.size[2] : 1) {}

  Index tasks() const { return cut.tasks(); }

  void run(Index task, R* staged) const {
    const Range rows = cut.rows_of(task), panels = cut.columns_of(task);
    const R* packed = static_cast<const R*>(stage.weights);
    for (Index first = 0; first < weights.depth; first += weights.chunk_depth) {
      const Range chunk = weights.chunk(first);
      const bool last = chunk.end == weights.depth;
      pointwise ? stage_points(rows, chunk, staged) : stage_windows(rows, chunk, staged);

      // What is staged next: the next chunk of these rows, or likely the first of the next rows.
      const Range next = weights.chunk(last ? 0 : chunk.end);
      const Index lines = pointwise ? ceil_div(next.size() * sizeof(R), 64) : 0;
      const auto upcoming = reinterpret_cast<uintptr_t>(x.data + next.begin) +
                            (last ? rows.end : rows.begin) * x.stride * sizeof(R);
      for (Index panel = panels.begin; panel < panels.end; ++panel) {
        const Range outputs = weights.outputs({panel, panel + 1});
        const R* own = packed + weights.offset(chunk, 0, outputs.begin);
        const R* following =
            panel + 1 < panels.end
                ? own + outputs.size() * chunk.size()
                : packed + weights.offset(next, 0, weights.outputs(panels).begin);
        R* c = out.at(rows.begin) + outputs.begin;
        const R* start = first ? c : static_cast<const R*>(stage.bias) + outputs.begin;
        const bool relu = last && stage.after.kind == Activation::kRelu;
        const Range fetched = share(lines, panels.size(), panel - panels.begin);
        multiply_panel<R>(
            {staged, own, chunk.size(), start, first ? out.stride : 0, c, out.stride, relu, {}},
            rows.size(), outputs.size(), following, [&](Range some) {
              for (Index row = some.begin; row < some.end; ++row)
                for (Index line = fetched.begin; line < fetched.end; ++line) {
                  const uintptr_t address = upcoming + row * x.stride * sizeof(R) + line * 64;
                  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
                }
            });
      }
    }
    if (stage.after.kind != Activation::kRelu && stage.after.kind != Activation::kNone)
      activate_rows(rows, weights.outputs(panels));
  }

 private:
  bool keeps_positions() const {
    for (int axis = 0; axis < 3; ++axis)
      if (stage.stride[axis] != 1 || stage.padding[axis] != 0) return false;
    return true;
  }

  void stage_points(Range rows, Range channels, R* staged) const {
    const Stage own = stage;  // a copy, which the stores cannot alias
    const Index stride = x.stride;
    auto group = [&](Index row, auto count) {
      constexpr int N = count();
      const R* from = x.at(row);
      R* to = staged + (row - rows.begin) * kStagedStride;
      for (Index c = channels.begin; c < channels.end; c += L, to += L) {
        Vec<R> y[N];
        UNROLL for (int i = 0; i < N; ++i) y[i] = load(from + i * stride + c);
        if (own.scale) prepare<R, N>(own, c, y);
        UNROLL for (int i = 0; i < N; ++i) store(to + i * kStagedStride, y[i]);
      }
    };
    Index row = rows.begin;
    for (; row + 6 <= rows.end; row += 6) group(row, std::integral_constant<int, 6>());
    for (; row < rows.end; ++row) group(row, std::integral_constant<int, 1>());
  }

  // Each run is written in whole vectors, whose excess the next run overwrites.
  void stage_windows(Range rows, Range chunk, R* staged) const {
    const Stage own = stage;
    const Map<R> x = this->x;
    struct Corner {
      Index at[3], position;
      bool plain;  // whether its window needs no padding and no norm
    } corners[kRows];
    Cursor cursor(out.grid, rows.begin);
    for (Index row = 0; row < rows.size(); ++row, cursor.advance()) {
      Index* at = corners[row].at;
      corners[row].plain = !own.scale;
      for (int axis = 0; axis < 3; ++axis) {
        at[axis] = cursor.at[axis] * own.stride[axis] - own.padding[axis];
        corners[row].plain &= at[axis] >= 0 && x.has(axis, at[axis] + (own.size[axis] - 1) * own.dilation[axis]);
      }
      corners[row].position = x.grid.position(cursor.image, at[0], at[1], at[2]);
    }
    const Index taps = run_taps, inputs = own.inputs;
    Weights<R>::each_run(chunk, taps * inputs, [&](Index run, Range items, Index column) {
      const Index tap = run * taps, w = tap % own.size[2] * own.dilation[2];
      const Index y = tap / own.size[2] % own.size[1] * own.dilation[1];
      const Index z = tap / (own.size[2] * own.size[1]) * own.dilation[0];
      const Index shift = x.grid.position(0, z, y, w);
      R* to = staged + column;
      for (Index row = 0; row < rows.size(); ++row, to += kStagedStride) {
        const Index* at = corners[row].at;
        const Index from = (corners[row].position + shift) * x.stride;
        if (corners[row].plain) {
          for (Index i = items.begin; i < items.end; i += L)
            store(to + (i - items.begin), load(x.data + (from + i))), barrier();
          continue;
        }
        Range inside = items;
        if (!x.has(0, at[0] + z) || !x.has(1, at[1] + y)) {
          inside.begin = items.end;
        } else if (const Index left = at[2] + w; left < 0 || left + taps > x.grid.size[2]) {
          inside = {std::clamp(-left * inputs, items.begin, items.end),
                    std::clamp((x.grid.size[2] - left) * inputs, items.begin, items.end)};
        }
        auto clear = [&](Index begin, Index end) {
          // The barrier keeps the compiler from making a call to memset of this.
          for (Index i = begin; i < end; i += L) store(to + (i - items.begin), Vec<R>{}), barrier();
        };
        clear(items.begin, inside.begin);
        for (Index i = inside.begin; i < inside.end; i += L) {
          Vec<R> value = load(x.data + (from + i));
          if (own.scale) prepare<R, 1>(own, i, &value);
          store(to + (i - items.begin), value), barrier();
        }
        clear(inside.end, items.end);
      }
    });
  }

  static INLINE void barrier() { __asm__ volatile(""); }

  void activate_rows(Range rows, Range outputs) const {
    for (Index row = rows.begin; row < rows.end; ++row)
      for (Index o = outputs.begin; o < outputs.end; o += L) {
        Vec<R> y = load(out.at(row) + o);
        activate<R, 1>(stage.after, &y);
        store(out.at(row) + o, y);
      }
  }

  const Stage& stage;
  const Map<R> x, out;
  const Weights<R> weights;
  const Cut cut;
  const bool pointwise;
  const Index run_taps;  // a stage with a norm never has adjoining positions
};

}  // namespace frozen
