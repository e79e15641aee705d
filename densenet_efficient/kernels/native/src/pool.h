// out = pool(activation(norm(x))), by average or maximum, and its gradients.
#pragma once

#include "norm.h"

// ABI. Only a maximum may have padding. Its size is limited, since scratch grows with it.
struct Window {
  Index maximum, size[3], stride[3], padding[3];

  Grid pooled(Grid grid) const {
    for (int axis = 0; axis < 3; ++axis)
      grid.size[axis] = (grid.size[axis] + 2 * padding[axis] - size[axis]) / stride[axis] + 1;
    return grid;
  }
};

template <class S>
class Pool {
  using R = RealOf<S>;
  static constexpr int L = kLanes<R>, kVectors = kTile / L;

 public:
  Pool(const Job& job, const Window& window, const View& x)
      : job(job), grid(job.grid), window(window), x(x), pooled(window.pooled(grid)),
        cells(window.size[0] * window.size[1] * window.size[2]),
        shrink(window.stride[0] * window.stride[1] * window.stride[2]), tiles(grid.tiles()) {}

  Index forward(const Norm& norm, const View& out) {
    Arena arena(job);
    take_scratch(arena);
    if (arena.lacking()) return arena.lacking();

    fill_affine(norm, x.channels, affine);
    act = norm.activation;
    each_tile(job, pooled.tiles(), x.channels, 4, [&](Index tile, Range channels) {
      Links links[kVectors];
      link_tile(tile, links);
      in_groups(channels, [&](Index c, auto group) {
        constexpr int N = group();
        fetch<S>(x, links[kVectors - 1].reach, c, N);
        for (int v = 0; v < kVectors; ++v) {
          Vec<R> result[N];
          Vec<IntOf<R>> unused[N];
          reduce<N>(links[v], c, result, unused);
          UNROLL for (int j = 0; j < N; ++j) store(out.row<S>(tile, c + j) + v * L, result[j]);
        }
      });
    });
    return 0;
  }

  // Overwrites into.sums, which has x's strides. `grad` is stored as x is.
  Index backward(const Norm& norm, const View& grad, const Pending& into, const NormGrads& out) {
    Arena arena(job);
    take_scratch(arena);
    auto* totals = arena.take<GradSums<R>>(x.channels);
    if (arena.lacking()) return arena.lacking();

    fill_affine(norm, x.channels, affine);
    act = norm.activation;
    std::fill_n(totals, x.channels, GradSums<R>{});
    // Windows may overlap, so threads share out channels rather than positions.
    const Index parts = std::min(job.threads.count, x.channels);
    in_parallel(job.threads, parts, [&](Index part) {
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
            act.specialise([&](auto relu) {
              absorb<relu()>(x.row<S>(absorbed, c), affine[c], act, sums, false, sums, totals[c],
                             unused);
            });
          }
      };
      for (Index tile = 0; tile < pooled.tiles(); ++tile) {
        Links links[kVectors];
        link_tile(tile, links);
        // No window from here on reaches back into an earlier image.
        absorb_until(tile * kTile / pooled.volume() * grid.volume() / kTile);
        for (const Links& some : links) clear_until(some.reach);
        in_groups(channels, [&](Index c, auto group) {
          fetch<S>(x, cleared, c, group());
          fetch<R>(into.sums, cleared, c, group());
          for (int v = 0; v < kVectors; ++v)
            scatter<group()>(links[v], c, grad.row<S>(tile, c) + v * L, into.sums.row<R>(0, c));
        });
      }
      absorb_until(tiles);
      for (Index c = channels.begin; c < channels.end; ++c)
        write_norm_grads(totals, 1, c, grid, norm, affine[c].scale, into, out);
    });
    return 0;
  }

 private:
  // The lanes of one vector of x that one cell of the window pairs with a pooled vector's lanes.
  // A cell in the padding has none.
  struct Link {
    Vec<IntOf<R>> gather, scatter;  // for pick_lanes, towards the pooled vector and back
    Index offset;                   // of that vector, in channel 0
    IntOf<R> cell;
  };
  struct Links {
    const Link *first, *last;
    Index reach;  // the tiles of x up to the last one linked
    const Link* begin() const { return first; }
    const Link* end() const { return last; }
  };

  void take_scratch(Arena& arena) {
    affine = arena.take<Affine<R>>(x.channels);
    tables = arena.take_private<Link>(cells * kTile);
  }

  // Links each vector of a pooled tile, cell by cell in the window's order.
  void link_tile(Index tile, Links* links) const {
    Index corners[kTile][3], starts[kTile];
    pooled.walk(tile, [&](Index lane, Index image, const Index* at) {
      Index* corner = corners[lane];
      for (int axis = 0; axis < 3; ++axis)
        corner[axis] = at[axis] * window.stride[axis] - window.padding[axis];
      starts[lane] = grid.position(image, corner[0], corner[1], corner[2]);
    });
    Link* next = tables.mine();
    for (Index first = 0; first < kTile; first += L, ++links) {
      *links = {next, next, 0};
      const Index count = std::min<Index>(L, pooled.filled(tile) - first);
      for (IntOf<R> cell = 0; cell < cells; ++cell) {
        const Index z = cell / (window.size[1] * window.size[2]);
        const Index y = cell / window.size[2] % window.size[1], w = cell % window.size[2];
        const Index shift = grid.position(0, z, y, w);
        uint64_t vector = -1;
        for (Index lane = 0; lane < count; ++lane) {
          const Index* corner = corners[first + lane];
          if (outside(0, corner[0] + z) || outside(1, corner[1] + y) || outside(2, corner[2] + w))
            continue;
          const uint64_t m = starts[first + lane] + shift;
          if (m / L != vector) {
            vector = m / L;
            const auto none = splat(IntOf<R>(-1));
            *next++ = {none, none, Index(m / kTile * x.tile_stride + vector * L % kTile), cell};
            links->reach = std::max<Index>(links->reach, m / kTile + 1);
          }
          next[-1].gather[lane] = m % L, next[-1].scatter[m % L] = lane;
        }
      }
      links->last = next;
    }
  }

  // Prefetches some channels of the tiles that the next pooled tile is first to read.
  template <class T>
  INLINE void fetch(const View& view, Index first, Index c, Index count) const {
    for (Index tile = first; tile < std::min(first + shrink, tiles); ++tile)
      for (Index i = 0; i < count * kTile; i += 64 / sizeof(T))
        __builtin_prefetch(view.row<T>(tile, c) + i, 0, 2);
  }

  bool outside(int axis, Index at) const { return uint64_t(at) >= uint64_t(grid.size[axis]); }

  // Calls visit(c, n) over `channels`, with n a constant: several at once share each link.
  template <class Visit>
  static INLINE void in_groups(Range channels, Visit visit) {
    Index c = channels.begin;
    for (; c + 4 <= channels.end; c += 4) visit(c, std::integral_constant<int, 4>());
    for (; c < channels.end; ++c) visit(c, std::integral_constant<int, 1>());
  }

  // A pooled vector for each of N channels and, for a maximum, the first cell that reached it.
  template <int N>
  INLINE void reduce(Links links, Index c, Vec<R>* result, Vec<IntOf<R>>* winner) const {
    const S* from = x.row<S>(0, c);
    const bool maximum = window.maximum;
    // Lanes past the last position stay zero. The others begin with their first cell.
    UNROLL for (int j = 0; j < N; ++j) result[j] = Vec<R>{}, winner[j] = splat(IntOf<R>(-1));
    act.specialise([&](auto relu) {
      for (const Link& link : links) {
        Vec<R> y[N];
        UNROLL for (int j = 0; j < N; ++j) y[j] = affine[c + j](load(from + link.offset + j * kTile));
        act.apply<R, relu(), N>(y);
        UNROLL for (int j = 0; j < N; ++j) {
          const Vec<R> v = pick_lanes<R>(y[j], link.gather);
          if (maximum) {
            // As in torch, the first of equals wins, and NaN beats everything.
            auto wins = (link.gather >= 0) & ((v > result[j]) | (v != v) | (winner[j] < 0));
            result[j] = wins ? v : result[j], winner[j] = wins ? splat(link.cell) : winner[j];
          } else {
            result[j] += v;
          }
        }
      }
    });
    if (!maximum) UNROLL for (int j = 0; j < N; ++j) result[j] /= R(cells);
  }

  template <int N>
  INLINE void scatter(Links links, Index c, const S* grad, R* to) const {
    const bool maximum = window.maximum;
    Vec<R> values[N];
    Vec<IntOf<R>> winner[N] = {};
    if (maximum) reduce<N>(links, c, values, winner);
    UNROLL for (int j = 0; j < N; ++j) values[j] = load(grad + j * kTile) / R(maximum ? 1 : cells);
    for (const Link& link : links)
      UNROLL for (int j = 0; j < N; ++j) {
        Vec<R> share = !maximum ? values[j] : winner[j] == link.cell ? values[j] : Vec<R>{};
        R* sums = to + link.offset + j * kTile;
        store(sums, load(sums) + pick_lanes<R>(share, link.scatter));
      }
  }

  const Job& job;
  const Grid& grid;
  const Window window;
  const View x;
  const Grid pooled;
  const Index cells, shrink, tiles;
  Affine<R>* affine;
  Activation act;
  Arena::Private<Link> tables;
};
