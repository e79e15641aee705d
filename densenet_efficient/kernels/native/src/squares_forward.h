// out = conv(activation(norm(x))) for a 3x3 filter, by Winograd's F(2x2, 3x3).
//
// Vectors run along squares, so nothing is transposed. "Tile" means 64 squares, and a "run" is as
// many of a tile's squares as lie in one row and fit in one vector.
#pragma once

#include "filter.h"
#include "norm.h"
#include "squares.h"
#include "winograd.h"

template <class R>
class SquaresForward {
  static constexpr int L = kLanes<R>;
  static constexpr Index kChunk = 256 / sizeof(R);  // input channels staged at once
  static constexpr Index kPlane = odd_lines(kChunk * kTile), kWidest = 256;

 public:
  // Whether this is faster than taking pairs. Few outputs or short rows cannot repay the staging.
  static bool suits(const Job& job, const Filter& filter, Index outputs) {
    const Index height = job.grid.size[1], width = job.grid.size[2];
    return filter.size[0] == 1 && filter.size[1] == 3 && filter.size[2] == 3 &&
           filter.dilation[1] == 1 && filter.dilation[2] == 1 && height % 2 == 0 && width % 2 == 0 &&
           width >= 12 && width <= kWidest && outputs >= 8 && outputs <= 48 &&
           job.grid.tiles() >= 16 * job.threads.count;
  }

  SquaresForward(const Job& job, const View& x, const Filter& filter, const View& out)
      : job(job), x(x), filter(filter), out(out), width(job.grid.size[2]),
        squares{job.grid.batch * job.grid.size[0], {1, job.grid.size[1] / 2, width / 2}},
        inputs(round_up(x.channels, L)), output_stride(odd_lines(16 * inputs)) {}

  Index run(const Norm& norm) {
    Arena arena(job);
    weights = arena.take<R>(out.channels * output_stride);
    affine = arena.take<Affine<R>>(x.channels);
    activated = arena.take_private<R>(4 * (kTile + 2 * width + 2 * L));
    planes = arena.take_private<R>(16 * kPlane);
    sums = arena.take_private<R>(16 * out.channels * kTile + L);
    if (arena.lacking()) return arena.lacking();

    fill_affine(norm, x.channels, affine);
    act = norm.activation;
    Team::run(job.threads, [&](Team& team) {
      team.each_small(out.channels, [&](Index o) { weigh(o); });
      team.each(squares.tiles(), [&](Index tile) { run_tile(tile); });
    });
    const Index end = job.grid.positions();
    for (Index o = 0; end % kTile && o < out.channels; ++o)
      std::fill_n(out.row<R>(end / kTile, o) + end % kTile, kTile - end % kTile, R{});
    return 0;
  }

 private:
  struct Run {
    Index lane, length, first;  // `first` is the position of its first square's top left
    bool top, bottom;           // whether the rows above and below are in the image
    uint64_t left, right;       // the lanes whose columns before and after are
  };
  struct Runs {
    Run runs[kTile];
    Index count = 0;
    Range read;  // the positions that they read, from the start of a vector
  };

  void weigh(Index output) const {
    const R* from = static_cast<const R*>(filter.data) + output * filter.output_stride;
    R* const to = weights + output * output_stride;
    for (Index tap = 0, stride = filter.input_stride; tap < 9; ++tap, from += filter.tap_stride)
      if (R* row = to + (tap / 3 * 4 + tap % 3) * inputs; stride == 1)
        pack_row<Fma<R>>(x.channels, [=](Index c) { return from[c]; }, row);
      else
        pack_row<Fma<R>>(x.channels, [=](Index c) { return from[c * stride]; }, row);
    for (Index c = 0; c < inputs; c += L) {
      for (int i = 0; i < 3; ++i) winograd::weigh(to + 4 * i * inputs + c, inputs);
      for (int j = 0; j < 4; ++j) winograd::weigh(to + j * inputs + c, 4 * inputs);
    }
  }

  Runs runs_of(Index tile) const {
    Runs all;
    squares.walk_rows(tile, [&](Index lane, Index length, Index image, const Index* at) {
      for (Index i = 0; i < length; i += L) {
        const Index column = at[2] + i, to_edge = squares.size[2] - 1 - column;
        all.runs[all.count++] = {lane + i, std::min<Index>(L, length - i),
                                 (image * squares.size[1] + at[1]) * 2 * width + 2 * column,
                                 at[1] > 0, at[1] + 1 < squares.size[1],
                                 ~uint64_t(column == 0), ~(to_edge < L ? uint64_t(1) << to_edge : 0)};
      }
    });
    const Run& last = all.runs[all.count - 1];
    all.read = {floor_div(all.runs[0].first - width - 1, L) * L,
                std::min(last.first + 2 * (width + last.length) + 1, job.grid.positions())};
    return all;
  }

  void run_tile(Index tile) const {
    const Runs all = runs_of(tile);
    const Range upcoming = runs_of(std::min(tile + 1, squares.tiles() - 1)).read;
    for (Index first = 0; first < x.channels; first += kChunk) {
      const Index end = std::min(first + kChunk, x.channels);
      act.specialise([&](auto relu) {
        for (Index c = first; c < end; ++c) stage<relu()>(all, c, planes.mine() + (c - first) * kTile);
      });
      // While this chunk is multiplied, fetch the next: a tile of x during each plane.
      const Index next = end < x.channels ? end : 0;
      const Range read = next ? all.read : upcoming;
      for (Index plane = 0; plane < 16; ++plane) {
        const Index t = std::clamp<Index>(read.begin + plane * kTile, 0, read.end - 1) / kTile;
        Ahead ahead = fetch_during<Fma<R>>(x.row<R>(t, next), kChunk * kTile * sizeof(R), out.channels,
                                           kTile, end - first);
        multiply<Fma<R>>({weights + plane * inputs + first, output_stride, planes.mine() + plane * kPlane,
                          kTile, sums.mine() + plane * out.channels * kTile, kTile, end - first, first > 0},
                         out.channels, squares.filled(tile), ahead);
      }
    }
    for (Index o = 0; o < out.channels; ++o)
      for (Index i = 0; i < all.count; ++i) write(all.runs[i], o);
  }

  // A run spills into the lanes after it, so runs and channels must go in order. No lane's sum
  // reads another lane, so what spills past the last square does no harm.
  template <bool Relu>
  INLINE void stage(const Runs& all, Index c, R* to) const {
    R* const row = activated.mine();
    const Affine<R> own = affine[c];
    const Index origin = all.read.begin, down = width;
    for (Index m = std::max<Index>(origin, 0), end = all.read.end; m < end; m += L) {
      Vec<R> y = own(load(x.row<R>(uint64_t(m) / kTile, c) + uint64_t(m) % kTile));
      act.apply<R, Relu, 1>(&y);
      store(row + (m - origin), y);
    }
    for (Index k = 0; k < all.count; ++k) {
      const Run run = all.runs[k];
      spread_rows({0, 1}, to + run.lane, kPlane, [&](int i, Index, Vec<R>* y) ALWAYS {
        const R* from = row + (run.first - origin + (i - 1) * down - 1);
        const bool inside = i == 0 ? run.top : i < 3 || run.bottom;
        UNROLL for (int j = 0; j < 4; j += 2) {
          const Vec<R> a = inside ? load(from + j) : Vec<R>{}, b = inside ? load(from + j + L) : Vec<R>{};
          y[j] = alternate<R, 0>(a, b, LaneNumbers<R>()), y[j + 1] = alternate<R, 1>(a, b, LaneNumbers<R>());
        }
        y[0] = keep_lanes<R>(y[0], run.left), y[3] = keep_lanes<R>(y[3], run.right);
      });
    }
  }

  INLINE void write(const Run& run, Index o) const {
    Vec<R> y[4];
    collect_square(sums.mine() + o * kTile + run.lane, out.channels * kTile, y);
    UNROLL for (int i = 0; i < 2; ++i) {
      R row[2 * L];
      store(row, interleave<R, 0>(y[2 * i], y[2 * i + 1], LaneNumbers<R>()));
      store(row + L, interleave<R, 1>(y[2 * i], y[2 * i + 1], LaneNumbers<R>()));
      const uint64_t m = run.first + i * width;
      const Index here = std::min<Index>(2 * run.length, kTile - m % kTile);
      std::copy_n(row, here, out.row<R>(m / kTile, o) + m % kTile);
      if (here < 2 * run.length) std::copy(row + here, row + 2 * run.length, out.row<R>(m / kTile + 1, o));
    }
  }

  const Job& job;
  const View x;
  const Filter filter;
  const View out;
  const Index width;
  const Grid squares;
  const Index inputs, output_stride;  // padded to whole vectors
  R* weights;                         // [outputs][16][inputs]
  Affine<R>* affine;
  Activation act;
  Arena::Private<R> activated;  // one channel's positions around a tile, in a row
  Arena::Private<R> planes;     // [16][kChunk][kTile]
  Arena::Private<R> sums;       // [16][outputs][kTile]
};
