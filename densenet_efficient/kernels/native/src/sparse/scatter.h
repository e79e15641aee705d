// A convolution that skips zeros, for training and for `freeze`: each nonzero input adds a multiple
// of its row of weights to the outputs around it.
#pragma once

#include "shape.h"

namespace sparse {

constexpr Index kGroup = 32;  // positions staged at once

// sums[place] = start + the sum of value * weights over a position's mask, and then ReLU if asked.
struct Rows {
  const uint64_t* masks;
  const float* values;
  Index position_stride, channel_stride;  // of the values
  const int32_t* places;                  // a position with a negative one is left out
  const float* weights;                   // [64][N vectors]
  float* sums;
  const float* start;  // null for the sums themselves
  bool relu;
  Ahead next_inputs, next_weights;  // what to fetch for each position
};

template <int N>
void add_rows(const Rows& rows, Index count) {
  Rows r = rows;
  Bits next(r.masks[0]);
  for (const int32_t* end = r.places + count; r.places != end; ++r.places, r.values += r.position_stride) {
    const Bits bits = next;
    next = Bits(*++r.masks);
    if (*r.places < 0) continue;
    V sums[N] = {};
    auto add = [&](uint64_t i) ALWAYS {
      const V value = splat(r.values[i * r.channel_stride]);
      const float* row = pinned(r.weights + i * (N * L));
      UNROLL for (int v = 0; v < N; ++v) sums[v] += value * load(row + v * L);
    };
    add(bits.first);
    if (r.next_inputs.step) prefetch(r.next_inputs.address, kTile * sizeof(float));
    prefetch(r.next_weights.address, r.next_weights.step);
    r.next_inputs.address += r.next_inputs.step, r.next_weights.address += r.next_weights.step;
    float* const to = r.sums + *r.places;
    const float* const start = pinned(r.start ? r.start : to);
    for (uint64_t mask = bits.rest; mask; mask &= mask - 1) add(__builtin_ctzll(mask));
    UNROLL for (int v = 0; v < N; ++v) sums[v] += load(start + v * L);
    if (r.relu) UNROLL for (int v = 0; v < N; ++v) sums[v] = relu(sums[v]);
    UNROLL for (int v = 0; v < N; ++v) store(to + v * L, sums[v]);
  }
}

template <size_t... I>
constexpr auto row_kernels(std::index_sequence<I...>) {
  return std::array{add_rows<I + 1>...};
}

// What the results start from. A 1x1 filter's go straight to `data` if there is any, through ReLU if asked.
struct Target {
  const float* bias;
  float* data;
  Index stride;
  bool relu;
};

// The results of a strip's position i are at data + places[i].
struct Results {
  const float* data;
  const int32_t* places;
};

class Scatter {
  static constexpr Index kCachedSums = 48 << 10;

 public:
  const Shape shape;
  const Grid grid;
  const Index strip;                            // the most positions that one call takes
  const Index position_stride, channel_stride;  // of the staged activations

  Scatter(const Shape& shape, const Grid& grid, bool channels_first)
      : shape(shape), grid(grid), strip(std::clamp<Index>(kCachedSums / shape.row / kTile, 1, 8) * kTile),
        position_stride(channels_first ? 1 : kTile), channel_stride(channels_first ? staged_rows() : 1) {}

  // Packs L inputs from `first` on, by chunk of 64 inputs, row of taps and panel. Returns whether
  // their weights are finite.
  static bool pack(const Shape& shape, const Filter& filter, Index first, float* to) {
    const Index chunk = first / kTile * kTile, depth = std::min<Index>(kTile, shape.inputs - chunk);
    Finite finite;
    Range panel{0, 0};
    shape.move_weights<true>(filter, first, [&](Index c, Index column, V weights) {
      for (Index i = 0; column < panel.begin || column >= panel.end; ++i) {
        const Index row = column / shape.row * shape.row;
        panel = shape.panel(i, kWidest), panel = {row + panel.begin, row + panel.end};
      }
      store(to + chunk * shape.rows + panel.begin * depth + (c - chunk) * panel.size() + column - panel.begin,
            weights);
      finite.show(weights);
    });
    return finite.all();
  }

  // In floats: the sums, the staged activations and their masks, and the places.
  Index scratch_size() const {
    return sums_size() + staged_rows() * (kTile + 2) + 2 + shape.taps * (strip + 2);
  }

  // source.stage(m, c, values, masks) activates kGroup positions from m on, and up to 64 channels from
  // c on. m lies whole groups from the first position. source.upcoming(m, c) is what that will read.
  template <class Source>
  INLINE Results convolve(Range positions, const float* weights, const Source& source, Target target,
                          float* scratch) const {
    static constexpr auto kernels = row_kernels(std::make_index_sequence<kWidest>());
    const Index reach = shape.taps / 2, total = grid.positions(), panels = shape.panels(kWidest);
    // The inputs above and below these add to the strip's outputs.
    const Range centres{std::max<Index>(positions.begin - reach, 0), std::min(positions.end + reach, total)};
    const Index count = centres.size(), first_read = centres.begin - reach * grid.size[2];
    float* const values = scratch + sums_size();
    auto* const masks = reinterpret_cast<uint64_t*>(values + staged_rows() * kTile);
    auto* const places = reinterpret_cast<int32_t*>(masks + staged_rows() + 1);

    if (reach || !target.data) target = {target.bias, scratch, shape.width, false};
    for (Index r = 0; r < shape.taps; ++r)
      shape.find_places(grid, centres, r - reach, target.stride, places + r * count);
    const int32_t* const own = places + reach * count;
    for (Index i = 0, end = reach ? own[count - 1] + shape.row : 0; i < end; i += shape.width)
      for (Index o = 0; o < shape.width; o += L) store(scratch + i + o, load(target.bias + o));

    auto group_of = [&](Index m) { return positions.begin + floor_div(m - positions.begin, kGroup) * kGroup; };
    const Index wrap = reads_once() ? 2 * kGroup - 1 : -1;
    for (Index c = 0; c < shape.inputs; c += kTile) {
      const Index depth = std::min<Index>(kTile, shape.inputs - c);
      const bool last = c + depth == shape.inputs;
      // The rows of taps share what was staged, and a gap between their inputs takes no room.
      Index staged = group_of(first_read), origin = staged;
      for (Index r = 0, first = first_read; r < shape.taps; ++r, first += grid.size[2]) {
        const Index gap = std::max<Index>(group_of(first) - staged, 0);
        staged += gap, origin += gap;
        for (Index k = 0; k < panels; ++k) {
          const Range panel = shape.panel(k, kWidest);
          const float* const next = weights + depth * panel.size();
          const Index step = round_up(ceil_div(kTile * panel.size() * sizeof(float), count), 64);
          for (Index i = 0; i < count; i += kGroup) {
            // One group ahead, so that the masks are known well before the loops that they end.
            for (; staged < first + std::min(i + 2 * kGroup, count); staged += kGroup)
              if (const Index row = (staged - origin) & wrap; staged + kGroup > 0 && staged < total)
                source.stage(staged, c, values + row * position_stride, masks + row);
            Ahead upcoming;
            if (k + 1 == panels && r + 1 == shape.taps)
              upcoming = source.upcoming(first_read + i + (last ? positions.size() : 0), last ? 0 : c + kTile);
            const Index row = (first + i - origin) & wrap;
            kernels[panel.size() / L - 1](
                {masks + row, values + row * position_stride, position_stride, channel_stride,
                 places + r * count + i, weights, target.data + panel.begin,
                 reach || c ? nullptr : target.bias + panel.begin, last && target.relu, upcoming,
                 {reinterpret_cast<uintptr_t>(next) + i * step, step}},
                std::min(kGroup, count - i));
          }
          weights = next;
        }
      }
    }
    return {target.data + reach * shape.width, own + (positions.begin - centres.begin)};
  }

 private:
  // Then two groups of activations take turns in the same rows, which stay in L1.
  bool reads_once() const { return shape.taps * shape.panels(kWidest) == 1; }

  Index staged_rows() const {
    const Index band = strip + 2 * kGroup;
    return odd_lines(reads_once() ? 2 * kGroup : band + (shape.taps - 1) * std::min(band, grid.size[2]));
  }
  Index sums_size() const {
    return (strip + (shape.taps > 1 ? strip / grid.size[2] + 9 : 0)) * shape.width;
  }
};

}  // namespace sparse
