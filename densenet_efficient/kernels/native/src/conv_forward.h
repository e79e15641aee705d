// out = conv(activation(norm(x))), and the statistics of out. The activation lives only in cache.
//
// If Paired, it works on pairs of positions: the products run on a grid half as wide, once for each
// of Winograd's planes, with a filter one tap wide. "Tile" then means a tile of that grid.
#pragma once

#include "buffers.h"
#include "filter.h"
#include "norm.h"
#include "squares_forward.h"
#include "winograd.h"
#ifdef SKIPS_ZEROS
#include "sparse/forward.h"
#endif

template <class S, bool Paired>
class ConvForward {
  using Math = MathOf<S>;
  using R = RealOf<S>;
  using Word = typename Math::Word;
  static constexpr int L = kLanes<R>, P = Math::kPack;
  static constexpr int kPlanes = Paired ? winograd::kPlanes : 1, kSpan = Paired ? 2 : 1;
  static constexpr bool kDirect = std::is_same_v<S, R> && !Paired;  // sums go straight to `out`
  static constexpr Index kStagedBytes = kScratchBytes / 2, kSumBytes = kScratchBytes * 3 / 8;

 public:
  ConvForward(const Job& job, const View& x, const Filter& filter, const View& out)
      : job(job), positions(job.grid), grid(narrowed(job).grid), x(x), filter(filter), out(out),
        taps(grid, narrowed(filter), 8 / kSpan),
        split(narrowed(job), out.channels, taps.count == 1 ? 6 : kSpan,
              kDirect ? out.channels : kSumBytes / (taps.strip * kPlanes * kTile * sizeof(R)),
              sizeof(Moments), kScratchBytes / 16),
        row_stride(taps.staged_stride()),
        chunk_size(std::min<Index>(128 / kSpan,
                                   kStagedBytes / (kPlanes * row_stride * sizeof(Word)) * P)),
        plane_stride(odd_lines(ceil_div(std::min(chunk_size, x.channels), P) * row_stride)) {}

  Index run(const Norm& norm, void* mean, void* var) {
    bool packs = Paired || P > 1 || filter.input_stride != 1;
    tap_stride = packs ? round_up(ceil_div(x.channels, P), L) : filter.tap_stride;
    output_stride = packs ? odd_lines(tap_stride * taps.count * kPlanes) : filter.output_stride;

    Arena arena(job);
    Word* packed = arena.take<Word>(packs ? out.channels * output_stride : 0);
    affine = arena.take<Affine<R>>(x.channels);
    auto* moments = arena.take<Moments>(split.tile_parts * out.channels);
    staged = arena.take_private<Word>(kPlanes * plane_stride);
    sums = arena.take_private<R>(kDirect ? 0 : taps.strip * kPlanes * split.widest() * kTile);
    if (arena.lacking()) return arena.lacking();

    weights = packs ? packed : static_cast<const Word*>(filter.data);
    fill_affine(norm, x.channels, affine);
    act = norm.activation;
    Team::run(job.threads, [&](Team& team) {
      if (packs)
        team.each_small(out.channels, [&](Index o) { pack_weights(o, packed + o * output_stride); });
      team.each(split.parts(), [&](Index part) {
        run_part(split.tiles(part), split.channels(part),
                 mean ? moments + split.tile_part(part) * out.channels : nullptr);
      });
    });
    if (mean) write_statistics<R>(moments, split.tile_parts, out.channels, mean, var);
    return 0;
  }

 private:
  static Job narrowed(Job job) { return job.grid.size[2] /= kSpan, job; }
  static Filter narrowed(Filter filter) { return filter.size[2] /= Paired ? 3 : 1, filter; }

  void pack_weights(Index output, Word* to) const {
    const R* from = static_cast<const R*>(filter.data) + output * filter.output_stride;
    for (Index tap = 0; tap < taps.count; ++tap, to += kPlanes * tap_stride)
      if constexpr (Paired) {
        for (int j = 0; j < 3; ++j, from += filter.tap_stride) pack_inputs(from, to + j * tap_stride);
        for (Index c = 0; c < tap_stride; c += L) winograd::weigh(to + c, tap_stride);
      } else {
        pack_inputs(from + tap * filter.tap_stride, to);
      }
  }

  void pack_inputs(const R* from, Word* to) const {
    if (Index stride = filter.input_stride; stride == 1)
      pack_row<Math>(x.channels, [=](Index c) { return from[c]; }, to);
    else
      pack_row<Math>(x.channels, [=](Index c) { return from[c * stride]; }, to);
  }

  void run_part(Range tiles, Range outputs, Moments* moments) const {
    if (moments) std::fill(moments + outputs.begin, moments + outputs.end, Moments{});
    // With few tiles, waiting for weights a chunk at a time would take much of the call.
    if (weights == filter.data && tiles.size() <= 8)
      for (Index i = outputs.begin * output_stride; i < outputs.end * output_stride; i += 16)
        __builtin_prefetch(weights + i, 0, 2);
    Range unmeasured{tiles.begin * kSpan, 0};
    for (Index first = tiles.begin; first < tiles.end; first += taps.strip) {
      Range strip{first, std::min(first + taps.strip, tiles.end)};
      for (Index c = 0; c < x.channels; c += chunk_size) {
        taps.each_band(strip, Paired ? L : kTile, [&](Index begin, Index end, Index offset) {
          act.specialise([&](auto relu) {
            if constexpr (Paired)
              stage_pairs<relu()>({begin, end}, offset, chunk(c));
            else
              stage<relu()>({begin, end}, offset, chunk(c));
          });
        });
        for (Index tile = strip.begin; tile < strip.end; ++tile)
          convolve(strip, tile, chunk(c), outputs);
      }
      write(strip, outputs);
      unmeasured.end = std::min(strip.end * kSpan, positions.tiles());
      if (moments && (unmeasured.size() >= Moments::kTiles || strip.end == tiles.end)) {
        for (Index o = outputs.begin; o < outputs.end; ++o)
          moments[o].measure<S>(positions, out, unmeasured, o);
        unmeasured.begin = unmeasured.end;
      }
    }
  }

  Range chunk(Index first) const { return {first, std::min(first + chunk_size, x.channels)}; }

  // Activates some positions into staged rows that run on across tiles. What lies beyond the grid
  // is left as it was, since every lane that reads it is masked.
  template <bool Relu>
  void stage(Range band, Index offset, Range inputs) const {
    const Index stride = row_stride;
    for (Index t = band.begin / kTile; t * kTile < band.end; ++t) {
      Word* to = staged.mine() + (t * kTile + offset);
      for (Index c = inputs.begin; c < inputs.end; c += P, to += stride) {
        // An odd last channel pairs with itself, under a weight of zero.
        Affine<R> affines[P];
        const S* rows[P];
        UNROLL for (int j = 0; j < P; ++j) {
          Index channel = std::min(c + j, inputs.end - 1);
          affines[j] = affine[channel], rows[j] = x.row<S>(t, channel);
        }
        // ReLU goes a vector at a time, to stay in registers; a call is worth a whole row.
        constexpr int N = Relu ? 1 : kTile / L;
        UNROLL for (int i = 0; i < kTile; i += N * L) {
          Vec<R> y[N * P];
          UNROLL for (int j = 0; j < N * P; ++j)
            y[j] = affines[j % P](load(rows[j % P] + i + j / P * L));
          act.apply<R, Relu, N * P>(y);
          UNROLL for (int j = 0; j < N; ++j) store(to + i + j * L, Math::pack(y + j * P));
        }
      }
    }
  }

  template <bool Relu>
  void stage_pairs(Range band, Index offset, Range inputs) const {
    const Index first = band.begin, last = band.end, end = positions.tiles() * kTile;
    R* const mine = staged.mine();
    const Index stride = row_stride, planes = plane_stride;
    const Taps sideways(grid, {nullptr, 0, 0, 0, {1, 1, 3}, {1, 1, 1}}, 1);
    uint64_t sides[3];
    for (Index pair = first; pair < last; pair += L) {
      if (pair == first || pair % kTile == 0) sideways.find_lanes(pair / kTile, sides);
      const uint64_t left = sides[0] >> pair % kTile, right = sides[2] >> pair % kTile;
      const S* from[4];
      for (int j = 0; j < 4; ++j) {
        Index m = std::clamp<Index>(2 * pair + (j - 1) * L, 0, end - L);
        from[j] = x.row<S>(m / kTile, 0) + m % kTile;
      }
      R* to = mine + (pair + offset);
      const Affine<R>* affines = affine;
      for (Index c = inputs.begin; c < inputs.end; ++c, to += stride) {
        Vec<R> row[4], y[4];
        UNROLL for (int j = 0; j < 4; ++j) row[j] = load(from[j] + c * kTile);
        winograd::gather<R>(row, y, LaneNumbers<R>());
        UNROLL for (int j = 0; j < 4; ++j) y[j] = affines[c](y[j]);
        act.apply<R, Relu, 4>(y);
        y[0] = keep_lanes<R>(y[0], left), y[3] = keep_lanes<R>(y[3], right);
        winograd::spread(y, to, planes);
      }
    }
  }

  void convolve(Range strip, Index tile, Range inputs, Range outputs) const {
    const Index depth = ceil_div(inputs.size(), P), place = tile - strip.begin;
    uint64_t lanes[kMostTaps];
    taps.find_lanes(tile, lanes);

    // While this chunk is multiplied, fetch the next one to be staged.
    const bool more = inputs.end < x.channels;
    const Range next = chunk(more ? inputs.end : 0);
    const Index next_tile = (more ? tile : tile + taps.strip + (!Paired && taps.count > 1)) * kSpan;
    const Word* mine = staged.mine() + place * kTile;
    R* const sums = sums_of(tile, place, outputs);
    Ahead ahead;
    for (int plane = 0; plane < kPlanes; ++plane) {
      if (plane % kSpan == 0)
        ahead = fetch_during<Math>(
            x.row<S>(std::min(next_tile + plane / kSpan, positions.tiles() - 1), next.begin),
            next.size() * kTile * sizeof(S), outputs.size(), kTile, depth * taps.count * kSpan);
      bool add = inputs.begin > 0;
      for (Index tap = 0; tap < taps.count; ++tap) {
        if (!lanes[tap]) continue;
        const Word* left = weights + outputs.begin * output_stride + inputs.begin / P;
        multiply<Math>({left + (tap * kPlanes + plane) * tap_stride, output_stride,
                        mine + taps.place(tap) + plane * plane_stride, row_stride,
                        sums + plane * outputs.size() * kTile, kTile, depth, add, lanes[tap]},
                       outputs.size(), grid.filled(tile), ahead);
        add = true;
      }
    }
  }

  R* sums_of(Index tile, Index place, Range outputs) const {
    if (kDirect) return out.row<R>(tile, outputs.begin);
    return sums.mine() + place * kPlanes * outputs.size() * kTile;
  }

  // Moves the sums into `out`, and clears the vectors past the last position.
  void write(Range strip, Range outputs) const {
    const Index tiles = positions.tiles();
    for (Index tile = strip.begin; tile < strip.end; ++tile) {
      const Index filled = grid.filled(tile);
      if (kDirect && filled == kTile) continue;
      const R* from = sums_of(tile, tile - strip.begin, outputs);
      for (Index o = outputs.begin; o < outputs.end; ++o, from += kTile)
        UNROLL for (int i = 0; i < kTile; i += L) {
          Vec<R> values[2] = {};
          if (i < filled && Paired) winograd::collect(from + i, outputs.size() * kTile, values);
          if (i < filled && !Paired) values[0] = load(from + i);
          if (Index t = tile * kSpan + i * kSpan / kTile; t < tiles)
            UNROLL for (int j = 0; j < kSpan; ++j)
              store(out.row<S>(t, o) + i * kSpan % kTile + j * L, values[j]);
        }
    }
  }

  const Job& job;
  const Grid positions, grid;
  const View x;
  const Filter filter;
  const View out;
  const Taps taps;
  const Split split;
  const Index row_stride, chunk_size, plane_stride;  // a chunk's input channels are staged at once
  const Word* weights;  // [outputs][taps][planes][inputs / P]
  Index output_stride, tap_stride;
  Affine<R>* affine;
  Activation act;
  Arena::Private<Word> staged;  // [planes][chunk_size / P][row_stride]
  Arena::Private<R> sums;       // [strip][planes][outputs][kTile]
};

template <class S>
Index conv_forward(const Job& job, const View& x, const Norm& norm, const Filter& filter,
                   const View& out, void* mean, void* var) {
#ifdef SKIPS_ZEROS
  if constexpr (std::is_same_v<MathOf<S>, Fma<float>>)
    if (sparse::Forward<S>::suits(job, x, norm, filter, out.channels))
      return sparse::Forward<S>(job, x, filter, out).run(norm, mean, var);
#endif
  if constexpr (std::is_same_v<S, RealOf<S>>)
    if (SquaresForward<S>::suits(job, filter, out.channels)) {
      const Index lacking = SquaresForward<S>(job, x, filter, out).run(norm);
      return lacking || !mean ? lacking : statistics<S>(job, out, mean, var);
    }
  // Rounding Winograd's differences to bfloat16 would cost accuracy, and under two tiles of
  // positions cannot repay transforming the weights.
  if constexpr (MathOf<S>::kPack == 1)
    if (filter.size[2] == 3 && filter.dilation[2] == 1 && job.grid.size[2] % 2 == 0 &&
        job.grid.tiles() > 2)
      return ConvForward<S, true>(job, x, filter, out).run(norm, mean, var);
  return ConvForward<S, false>(job, x, filter, out).run(norm, mean, var);
}
