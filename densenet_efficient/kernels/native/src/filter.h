// A convolution's weights, and which neighbours each of its taps reads.
#pragma once

#include "layout.h"

constexpr int kMostTaps = 27;

// ABI. Weights [outputs][inputs][taps] with any strides. Each axis has size 1 or 3.
struct Filter {
  void* data;
  Index output_stride, input_stride, tap_stride, size[3], dilation[3];
};

// A tap reads position m + shift(tap), for those lanes of a tile where that is inside the image.
class Taps {
 public:
  Taps(const Grid& grid, const Filter& filter, Index least_strip) : grid_(grid) {
    const Index* size = filter.size;
    // A tap that is outside the image everywhere reads nothing, so it needs no halo.
    Index far[3];
    for (int axis = 0; axis < 3; ++axis) {
      reach_[axis] = std::min(filter.dilation[axis], grid.size[axis]);
      far[axis] = reach_[axis] % grid.size[axis];
    }
    for (Index z = -(size[0] / 2); z <= size[0] / 2; ++z)
      for (Index y = -(size[1] / 2); y <= size[1] / 2; ++y)
        for (Index x = -(size[2] / 2); x <= size[2] / 2; ++x)
          taps_[count++] = {{z, y, x}, grid.position(0, z * far[0], y * far[1], x * far[2])};
    halo = ceil_div(shift(count - 1), kTile);
    strip = count == 1 ? 1 : std::min(grid.tiles(), std::max(least_strip, 2 * halo));
  }

  Index count = 0;
  Index halo;   // tiles that the taps reach on either side
  Index strip;  // tiles staged at once, between two halos

  Index shift(Index tap) const { return taps_[tap].shift; }
  Index mirror(Index tap) const { return count - 1 - tap; }
  Index staged_stride() const { return count == 1 ? kTile : odd_lines((strip + 2 * halo) * kTile); }

  Range with_halos(Range strip) const {
    return {std::max<Index>(strip.begin - halo, 0), std::min(strip.end + halo, grid_.tiles())};
  }

  void find_lanes(Index tile, uint64_t* lanes) const {
    uint64_t first[3] = {}, last[3] = {};
    if (count > 1)
      grid_.walk_rows(tile, [&](Index lane, Index length, Index, const Index* at) {
        const uint64_t row = kAllLanes >> (kTile - length) << lane;
        for (int axis = 0; axis < 2; ++axis) {
          if (at[axis] < reach_[axis]) first[axis] |= row;
          if (at[axis] >= grid_.size[axis] - reach_[axis]) last[axis] |= row;
        }
        // The lanes of this piece of the row that lie before position `end`.
        auto before = [&](Index end) {
          const Index count = std::clamp<Index>(end - at[2], 0, length);
          return count ? kAllLanes >> (kTile - count) << lane : 0;
        };
        first[2] |= before(reach_[2]);
        last[2] |= row & ~before(grid_.size[2] - reach_[2]);
      });
    for (Index tap = 0; tap < count; ++tap) {
      lanes[tap] = grid_.lanes(tile);
      for (int axis = 0; axis < 3; ++axis)
        if (Index step = taps_[tap].step[axis]) lanes[tap] &= ~(step < 0 ? first : last)[axis];
    }
  }

 private:
  struct Tap {
    Index step[3], shift;
  };
  const Grid& grid_;
  Index reach_[3];
  Tap taps_[kMostTaps];
};

// Packs value(0) ... value(count - 1) into words, padded with zeros to whole vectors.
template <class Math, class Value>
INLINE void pack_row(Index count, Value value, typename Math::Word* out) {
  using R = typename Math::Real;
  constexpr int L = kLanes<R>, P = Math::kPack;
  for (Index first = 0; first < count; first += L * P, out += L) {
    R values[P][L] = {};
    if (first + L * P <= count)
      UNROLL for (int i = 0; i < L * P; ++i) values[i % P][i / P] = value(first + i);
    else
      for (int i = 0; i < count - first; ++i) values[i % P][i / P] = value(first + i);
    Vec<R> vectors[P];
    UNROLL for (int i = 0; i < P; ++i) vectors[i] = load(values[i]);
    store(out, Math::pack(vectors));
  }
}
