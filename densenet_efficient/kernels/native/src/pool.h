// out = pool(relu(norm(x))), by average or maximum, and its gradients.
#pragma once

#include "norm.h"

// ABI. Only a maximum may have padding.
struct Window {
  Index maximum, size[3], stride[3], padding[3];
};

template <class S>
class Pool {
  using R = RealOf<S>;
  static constexpr int L = kLanes<R>, kVectors = kTile / L;

 public:
  Pool(const Job& job, const Window& window, const View& x)
      : job(job), grid(job.grid), window(window), x(x), pooled(grid),
        cells(window.size[0] * window.size[1] * window.size[2]) {
    for (int axis = 0; axis < 3; ++axis)
      pooled.size[axis] =
          (grid.size[axis] + 2 * window.padding[axis] - window.size[axis]) / window.stride[axis] + 1;
  }

  Index forward(const Norm& norm, const View& out) {
    Arena arena(job);
    take_scratch(arena);
    if (arena.lacking()) return arena.lacking();

    fill_affine(norm, x.channels, affine);
#pragma omp parallel for num_threads(job.threads)
    for (Index tile = 0; tile < pooled.tiles(); ++tile) {
      const Index* offsets = locate(tile);
      for (Index c = 0; c < x.channels; ++c) {
        Vec<R> result[kVectors];
        IntOf<R> winners[kTile];
        reduce(offsets, c, result, winners);
        UNROLL for (int i = 0; i < kTile; i += L)
          store(out.row<S>(tile, c) + i, keep_lanes<R>(result[i / L], pooled.lanes(tile) >> i));
      }
    }
    return 0;
  }

  // Overwrites into.sums, which has x's strides. `grad` is stored as x is.
  Index backward(const Norm& norm, const View& grad, const Pending& into, const NormGrads& out) {
    Arena arena(job);
    take_scratch(arena);
    auto* totals = arena.take<GradSums<R>>(x.channels);
    if (arena.lacking()) return arena.lacking();

    fill_affine(norm, x.channels, affine);
    std::fill_n(totals, x.channels, GradSums<R>{});
    // Windows may overlap, so threads share out channels rather than positions.
    const Index parts = std::min(job.threads, x.channels);
#pragma omp parallel for num_threads(job.threads)
    for (Index part = 0; part < parts; ++part) {
      const Range channels = share(x.channels, parts, part);
      Index cleared = 0, absorbed = 0;
      auto clear_until = [&](Index end) {
        for (; cleared < end; ++cleared)
          std::fill_n(into.sums.row<R>(cleared, channels.begin), channels.size() * kTile, R{});
      };
      auto absorb_until = [&](Index end) {
        clear_until(end);
        for (Vec<R> unused[kVectors]; absorbed < end; ++absorbed)
          for (Index c = channels.begin; c < channels.end; ++c) {
            R* sums = into.sums.row<R>(absorbed, c);
            absorb(x.row<S>(absorbed, c), affine[c], sums, false, sums, totals[c], unused);
          }
      };
      for (Index tile = 0; tile < pooled.tiles(); ++tile) {
        const Index* offsets = locate(tile);
        // No window from here on reaches back into an earlier image.
        absorb_until(tile * kTile / pooled.volume() * grid.volume() / kTile);
        clear_until(*std::max_element(offsets, offsets + cells * kTile) / x.tile_stride + 1);
        for (Index c = channels.begin; c < channels.end; ++c)
          scatter(offsets, c, grad.row<S>(tile, c), into.sums.row<R>(0, c));
      }
      absorb_until(grid.tiles());
      for (Index c = channels.begin; c < channels.end; ++c)
        write_norm_grads(totals, 1, c, grid, norm, affine[c].scale, into, out);
    }
    return 0;
  }

 private:
  void take_scratch(Arena& arena) {
    affine = arena.take<Affine<R>>(x.channels);
    tables = arena.take_private<Index>(cells * kTile);
  }

  // [cells][kTile]: where in channel 0 of x each cell of a pooled tile's windows lies. A cell in
  // the padding repeats its neighbour, which leaves a maximum and its first place unchanged.
  const Index* locate(Index tile) const {
    Index* offsets = tables.mine();
    std::fill_n(offsets, cells * kTile, 0);
    pooled.walk(tile, [&](Index lane, Index image, const Index* at) {
      auto place = [&](int axis, Index i) {
        return std::clamp<Index>(at[axis] * window.stride[axis] - window.padding[axis] + i, 0,
                                 grid.size[axis] - 1);
      };
      Index* to = offsets + lane;
      for (Index z = 0; z < window.size[0]; ++z)
        for (Index y = 0; y < window.size[1]; ++y)
          for (Index w = 0; w < window.size[2]; ++w, to += kTile) {
            Index m = grid.position(image, place(0, z), place(1, y), place(2, w));
            *to = m / kTile * x.tile_stride + m % kTile;
          }
    });
    return offsets;
  }

  // One channel of a pooled tile and, for a maximum, the cell that each value came from.
  INLINE void reduce(const Index* offsets, Index c, Vec<R>* result, IntOf<R>* winners) const {
    const S* from = x.row<S>(0, c);
    const Affine<R> mine = affine[c];
    for (int i = 0; i < kTile; i += L) {
      Vec<R> best{};
      Vec<IntOf<R>> winner{};
      for (Index cell = 0; cell < cells; ++cell) {
        S values[L];
        UNROLL for (int lane = 0; lane < L; ++lane) values[lane] = from[offsets[cell * kTile + i + lane]];
        Vec<R> y = mine.activate(load(values));
        if (window.maximum) {
          auto wins = (y > best) | (y != y);
          best = wins ? y : best, winner = wins ? splat(IntOf<R>(cell)) : winner;
        } else {
          best += y;
        }
      }
      result[i / L] = window.maximum ? best : best / R(cells);
      store(winners + i, winner);
    }
  }

  INLINE void scatter(const Index* offsets, Index c, const S* grad, R* to) const {
    R values[kTile];
    UNROLL for (int i = 0; i < kTile; i += L)
      store(values + i, window.maximum ? load(grad + i) : load(grad + i) / R(cells));
    if (window.maximum) {
      Vec<R> unused[kVectors];
      IntOf<R> winners[kTile];
      reduce(offsets, c, unused, winners);
      for (int lane = 0; lane < kTile; ++lane)
        to[offsets[winners[lane] * kTile + lane]] += values[lane];
    } else {
      for (Index cell = 0; cell < cells; ++cell, offsets += kTile)
        UNROLL for (int lane = 0; lane < kTile; ++lane) to[offsets[lane]] += values[lane];
    }
  }

  const Job& job;
  const Grid& grid;
  const Window window;
  const View x;
  Grid pooled;
  const Index cells;
  Affine<R>* affine;
  Arena::Private<Index> tables;
};
