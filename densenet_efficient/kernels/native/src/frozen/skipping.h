// A 1x1 or 3x3 convolution of a ReLU's output, by ../sparse/scatter.h.
#pragma once

#include "../sparse/scatter.h"
#include "stage.h"

namespace frozen {

class Skipping {
  static constexpr int L = sparse::L;
  using V = sparse::V;

 public:
  // For a stage whose inputs come from ReLU, with that share of nonzeros.
  static bool suits(const Job& job, const Stage& stage, double density) {
    for (int axis = 0; axis < 3; ++axis)
      if (stage.stride[axis] != 1 || stage.padding[axis] != stage.size[axis] / 2) return false;
    return sparse::Shape::fits(stage.size, stage.dilation, stage.outputs) &&
           shape_of(stage).pays(job, stage.size[2] > 1 ? 1.65 : 1, INFINITY, [=] { return density; });
  }

  // `from` is [taps][inputs][outputs].
  static Index pack(const Stage& stage, const void* from, float* to) {
    const Filter filter{const_cast<void*>(from), 1, stage.outputs, stage.inputs * stage.outputs, {}, {}};
    for (Index c = 0; to && c < stage.inputs; c += L) sparse::Scatter::pack(shape_of(stage), filter, c, to);
    return shape_of(stage).size();
  }

  static Index scratch_size(const Stage& stage, const Grid& grid) {
    return sparse::Scatter(shape_of(stage), grid, false).scratch_size();
  }

  Skipping(const Stage& stage, const Map<float>& x, const Map<float>& out, Index threads)
      : own(stage), x(x), out(out), scatter(shape_of(stage), x.grid, false),
        cut(threads, x.grid.positions(), 1, scatter.strip, 1, 1) {}

  Index tasks() const { return cut.tasks(); }

  void run(Index task, float* scratch) const {
    const Range rows = cut.rows_of(task);
    const Activation after = own.after;
    const bool relu = after.kind == Activation::kRelu;
    const sparse::Target target{static_cast<const float*>(own.bias), out.at(rows.begin), out.stride, relu};
    const sparse::Results results =
        scatter.convolve(rows, static_cast<const float*>(own.weights), *this, target, scratch);
    if (results.data == target.data && (relu || after.kind == Activation::kNone)) return;
    for (Index i = 0, width = scatter.shape.width; i < rows.size(); ++i) {
      const float* from = results.data + results.places[i];
      float* to = out.at(rows.begin + i);
      for (Index o = 0; o < width; o += L) {
        V y = load(from + o);
        activate<float, 1>(after, &y);
        store(to + o, y);
      }
    }
  }

  // With no norm of its own, the stage reads what an earlier ReLU left.
  __attribute__((noinline)) void stage(Index first, Index c, float* values, uint64_t* masks) const {
    const Range inside{std::max<Index>(-first, 0), std::min(sparse::kGroup, x.grid.positions() - first)};
    const Index depth = std::min<Index>(kTile, own.inputs - c), stride = x.stride;
    const float *scale = static_cast<const float*>(own.scale), *shift = static_cast<const float*>(own.shift);
    auto each = [&](Index vectors, bool normalises, uint64_t real) ALWAYS {
      V a[kTile / L] = {}, b[kTile / L] = {};
      UNROLL for (int v = 0; v < kTile / L; ++v)
        if (normalises && v < vectors) a[v] = load(scale + c + v * L), b[v] = load(shift + c + v * L);
      const float* from = x.at(first + inside.begin) + c;
      for (Index p = inside.begin; p < inside.end; ++p, from += stride) {
        uint64_t mask = 0;
        UNROLL for (int v = 0; v < kTile / L; ++v) {
          if (v >= vectors) break;
          V y = load(from + v * L);
          if (normalises) y = sparse::relu(y * a[v] + b[v]);
          store(values + p * kTile + v * L, y), mask |= sparse::passing(y) << v * L;
        }
        masks[p] = mask & real;
      }
    };
    if (depth < kTile) return each(ceil_div(depth, L), scale, kAllLanes >> (kTile - depth));
    scale ? each(kTile / L, true, kAllLanes) : each(kTile / L, false, kAllLanes);
  }

  Ahead upcoming(Index m, Index c) const {
    const Index step = x.stride * sizeof(float);
    return {reinterpret_cast<uintptr_t>(x.data + c) + m * step, step};
  }

 private:
  static sparse::Shape shape_of(const Stage& stage) { return {stage.inputs, stage.outputs, stage.size[2]}; }

  const Stage& own;
  const Map<float> x, out;
  const sparse::Scatter scatter;
  const Cut cut;
};

}  // namespace frozen
