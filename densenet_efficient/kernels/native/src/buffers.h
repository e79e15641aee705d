// Single passes over a buffer: copies to and from torch's layouts, statistics, finishing.
#pragma once

#include "norm.h"

// ABI. A torch tensor whose spatial axes merge into one.
struct Strided {
  void* data;
  Index image_stride, channel_stride, position_stride;
};

// Copies a vector's worth of values one way or the other, converting them if the types differ.
template <bool Load, class S, class B>
INLINE void move_vector(S* tensor, B* buffer) {
  if constexpr (Load)
    store(buffer, load(tensor));
  else
    store(tensor, load(buffer));
}

// The same for a square of positions by channels, where the tensor is channels-last.
template <bool Load, class S, class B>
INLINE void move_square(S* tensor, const Index* offsets, B* buffer) {
  using R = RealOf<S>;
  Vec<R> square[kLanes<R>];
  UNROLL for (int r = 0; r < kLanes<R>; ++r)
    square[r] = Load ? load(tensor + offsets[r]) : load(buffer + r * kTile);
  transpose<R>(square);
  UNROLL for (int r = 0; r < kLanes<R>; ++r)
    Load ? store(buffer + r * kTile, square[r]) : store(tensor + offsets[r], square[r]);
}

// Copies a tensor of S into a buffer of B if Load, and the other way if not.
template <bool Load, class S, class B>
Index copy(const Job& job, const Strided& tensor, const View& buffer) {
  constexpr int L = kLanes<RealOf<S>>;
  const Grid& grid = job.grid;
  each_tile(job, grid.tiles(), buffer.channels, L, [&](Index tile, Range channels) {
    Index offsets[kTile];
    grid.walk(tile, [&](Index lane, Index image, const Index* at) {
      offsets[lane] =
          image * tensor.image_stride + grid.position(0, at[0], at[1], at[2]) * tensor.position_stride;
    });
    for (Index c = channels.begin; c < channels.end; c += L)
      for (int i = 0; i < kTile; i += L) {
        const Index filled = std::clamp<Index>(grid.filled(tile) - i, 0, L);
        const Index count = std::min<Index>(L, buffer.channels - c);
        S* from = static_cast<S*>(tensor.data) + c * tensor.channel_stride;
        B* row = buffer.row<B>(tile, c) + i;
        if (filled == L && count == L && tensor.channel_stride == 1) {
          move_square<Load>(from, offsets + i, row);
          continue;
        }
        bool adjacent = filled == L;
        for (int lane = 1; lane < filled; ++lane) adjacent &= offsets[i + lane] == offsets[i] + lane;
        for (Index r = 0; r < count; ++r, from += tensor.channel_stride, row += kTile) {
          if (adjacent) {
            move_vector<Load>(from + offsets[i], row);
            continue;
          }
          S lanes[L] = {};
          for (int lane = 0; Load && lane < filled; ++lane) lanes[lane] = from[offsets[i + lane]];
          move_vector<Load>(lanes, row);
          for (int lane = 0; !Load && lane < filled; ++lane) from[offsets[i + lane]] = lanes[lane];
        }
      }
  });
  return 0;
}

template <class S>
Index statistics(const Job& job, const View& x, void* mean, void* var) {
  const Split split(job, x.channels, 0, x.channels, sizeof(Moments));
  Arena arena(job);
  auto* moments = arena.take<Moments>(split.tile_parts * x.channels);
  if (arena.lacking()) return arena.lacking();

  std::fill_n(moments, split.tile_parts * x.channels, Moments{});
  in_parallel(job.threads, split.parts(), [&](Index part) {
    const Range tiles = split.tiles(part), channels = split.channels(part);
    for (Index t = tiles.begin; t < tiles.end; t += Moments::kTiles)
      for (Index c = channels.begin; c < channels.end; ++c)
        moments[split.tile_part(part) * x.channels + c].measure<S>(
            job.grid, x, {t, std::min(t + Moments::kTiles, tiles.end)}, c);
  });
  write_statistics<RealOf<S>>(moments, split.tile_parts, x.channels, mean, var);
  return 0;
}

template <class S>
Index finish(const Job& job, const Pending& grad) {
  each_tile(job, job.grid.tiles(), grad.sums.channels, 1, [&](Index tile, Range channels) {
    for (Index c = channels.begin; c < channels.end; ++c)
      finish_row<S>(grad, tile, c, job.grid.lanes(tile), grad.sums.row<RealOf<S>>(tile, c));
  });
  return 0;
}
