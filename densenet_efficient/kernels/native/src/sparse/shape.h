// A 1x1 or 3x3 filter as rows of weights, and whether skipping zeros is the faster way to apply it.
//
// Each input channel has one row for each row of taps, with the outputs of its taps side by side,
// mirrored. So a row lines up with three adjacent positions of a channels-last map, if that map has
// a spare position between the rows of an image.
#pragma once

#include "masks.h"

namespace sparse {

// A panel has at most this many vectors of a row, so that 64 of them fit in L1.
constexpr int kWidest = kVectorBytes == 64 ? 8 : 12;

struct Shape {
  static constexpr Index kLongestRow = 512;  // which bounds the scratch

  Index inputs, outputs, taps;  // taps along each of the last two axes
  Index width = round_up(outputs, L), row = taps * width, rows = taps * row;

  static bool fits(const Index* size, const Index* dilation, Index outputs) {
    const Index taps = size[2];
    return size[0] == 1 && size[1] == taps && (taps == 1 || (taps == 3 && dilation[1] * dilation[2] == 1)) &&
           taps * round_up(outputs, L) <= kLongestRow;
  }

  // density() gives the share of inputs that are not zero. `gain` is how much faster than a direct
  // product the dense code is, and `positions` is how many share the cost of packing the weights.
  template <class Density>
  bool pays(const Job& job, double gain, double positions, Density density) const {
    if (job.skipping != Job::kWherePaying) return job.skipping == Job::kAlways;
    // In multiply-adds of a vector for each position and input, fitted to timings with AVX2 and AVX-512.
    const double vectors = rows / L, loops = 0.9 * taps * panels(kWidest);
    const double dense = 0.95 * taps * taps * outputs / L / gain, fixed = loops + 1 + 16 * vectors / positions;
    const double most = (dense - fixed) / (vectors + loops);
    return most > 0.25 && density() < most;  // below that, sampling would rarely repay its time
  }

  Index size() const { return inputs * rows; }
  Index panels(Index widest) const { return ceil_div(row / L, widest); }
  Range panel(Index i, Index widest) const {
    const Range vectors = share(row / L, panels(widest), i);
    return {vectors.begin * L, vectors.end * L};
  }

  // Writes where each position lies in a channels-last map that starts with the first of them, or -1
  // if its image has no row `dy` below it.
  void find_places(const Grid& grid, Range positions, Index dy, Index stride, int32_t* to) const {
    const Index length = taps > 1 ? grid.size[2] : grid.positions(), height = grid.size[1];
    Index line = positions.begin / length, y = line % height, place = 0;
    for (Index m = positions.begin; m < positions.end; place += stride, y = y + 1 < height ? y + 1 : 0) {
      const bool inside = uint64_t(y + dy) < uint64_t(height);
      for (const Index end = std::min(positions.end, ++line * length); m < end; ++m, place += stride)
        *to++ = inside ? place : -1;
    }
  }

  // Moves the weights of L inputs, from `first` on, out of a filter if Load, and into it if not.
  // visit(input, column of its rows, vector) takes or fills in each vector.
  template <bool Load, class Visit>
  INLINE void move_weights(const Filter& filter, Index first, Visit visit) const {
    const Index count = std::min<Index>(L, inputs - first), stride = filter.input_stride;
    for (Index o = 0; o < width; o += L)
      for (Index tap = 0; tap < taps * taps; ++tap) {
        V square[L] = {};
        auto visit_all = [&] {
          const Index column = tap / taps * row + (taps - 1 - tap % taps) * width + o;
          for (Index i = 0; i < count; ++i) visit(first + i, column, square[i]);
        };
        if (!Load) visit_all(), transpose<float>(square);
        for (Index r = 0; r < std::min<Index>(L, outputs - o); ++r) {
          float* const at = static_cast<float*>(filter.data) + first * stride + tap * filter.tap_stride +
                            (o + r) * filter.output_stride;
          if (stride == 1 && count == L)
            Load ? void(square[r] = load(at)) : store(at, square[r]);
          else
            for (Index i = 0; i < count; ++i)
              Load ? void(square[r][i] = at[i * stride]) : void(at[i * stride] = square[r][i]);
        }
        if (Load) transpose<float>(square), visit_all();
      }
  }
};

}  // namespace sparse
