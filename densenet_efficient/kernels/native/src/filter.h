// A convolution's weights, and which neighbours each of its taps reads.
#pragma once

#include "layout.h"

constexpr int kMostTaps = 27;

// ABI. Weights [outputs][inputs][taps] with any strides. Each axis has size 1 or 3.
struct Filter {
  void* data;
  Index output_stride, input_stride, tap_stride, size[3], dilation[3];
};

// A tap reads position m + shift, for those lanes of a tile where that is inside the image.
//
// A strip of tiles is staged into one row for each channel. The row holds a copy of the strip, with
// its margins, for each band of taps whose shifts lie close. So its length is bounded, however far
// apart the rows and slices of an image lie.
class Taps {
 public:
  Taps(const Grid& grid, const Filter& filter, Index least_strip) : grid_(grid) {
    const Index* size = filter.size;
    // A tap that is outside the image everywhere reads nothing, so it needs no margin.
    Index far[3], shifts[kMostTaps];
    for (int axis = 0; axis < 3; ++axis) {
      reach_[axis] = std::min(filter.dilation[axis], grid.size[axis]);
      far[axis] = reach_[axis] % grid.size[axis];
    }
    for (Index z = -(size[0] / 2); z <= size[0] / 2; ++z)
      for (Index y = -(size[1] / 2); y <= size[1] / 2; ++y)
        for (Index x = -(size[2] / 2); x <= size[2] / 2; ++x, ++count) {
          taps_[count] = {{z, y, x}, 0};
          shifts[count] = grid.position(0, z * far[0], y * far[1], x * far[2]);
        }
    const Index margin = ceil_div(shifts[count - 1], kTile);
    strip = margin > least_strip ? least_strip : std::max(least_strip, 2 * margin);
    strip = count == 1 ? 1 : std::min(grid.tiles(), strip);
    find_bands(shifts);
  }

  // Taps that shift by `least` to `most` positions. The staged row has the strip's first position
  // at `origin`, which may lie outside the row.
  struct Band {
    Index least, most, origin;
  };

  Index count = 0;
  Index strip;  // tiles staged at once

  // Where in a staged row the tap finds what it reads for the strip's first position.
  Index place(Index tap) const { return taps_[tap].place; }
  Index mirror(Index tap) const { return count - 1 - tap; }
  Index staged_stride() const { return count == 1 ? kTile : odd_lines(staged_); }

  // Calls visit(first, last, offset) for each run of whole `unit`s of positions that a strip's taps
  // read. Position m belongs at m + offset in a staged row.
  template <class Visit>
  INLINE void each_band(Range strip, Index unit, Visit visit) const {
    for (Index i = 0; i < band_count_; ++i) {
      const Band& band = bands_[i];
      const Index first = strip.begin * kTile + floor_div(band.least, unit) * unit;
      const Index last = strip.end * kTile - floor_div(-band.most, unit) * unit;
      visit(std::max<Index>(first, 0), std::min(last, grid_.positions()),
            band.origin - strip.begin * kTile);
    }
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
  void find_bands(const Index* shifts) {
    Index order[kMostTaps];
    for (Index i = 0; i < count; ++i) {
      Index at = i;
      for (; at > 0 && shifts[order[at - 1]] > shifts[i]; --at) order[at] = order[at - 1];
      order[at] = i;
    }
    for (Index i = 0; i < count; ++i) {
      const Index shift = shifts[order[i]], start = floor_div(shift, kTile) * kTile;
      if (i == 0 || bands_[band_count_ - 1].origin + start > staged_)
        bands_[band_count_++] = {shift, shift, staged_ - start};
      Band& band = bands_[band_count_ - 1];
      band.most = shift, taps_[order[i]].place = band.origin + shift;
      staged_ = round_up(band.origin + shift, kTile) + strip * kTile;
    }
  }

  struct Tap {
    Index step[3], place;
  };
  const Grid& grid_;
  Index reach_[3], band_count_ = 0, staged_ = 0;
  Tap taps_[kMostTaps];
  Band bands_[kMostTaps];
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
