// out = conv(relu(norm(x))), and the statistics of out. The activation lives only in cache.
#pragma once

#include "filter.h"
#include "norm.h"

template <class S>
class ConvForward {
  using Math = MathOf<S>;
  using R = RealOf<S>;
  using Word = typename Math::Word;
  static constexpr int L = kLanes<R>, P = Math::kPack;
  static constexpr bool kDirect = std::is_same_v<S, R>;  // sums need no rounding, so go to `out`
  static constexpr Index kChunk = 128;  // input channels staged at once

 public:
  ConvForward(const Job& job, const View& x, const Filter& filter, const View& out)
      : job(job), grid(job.grid), x(x), filter(filter), out(out), taps(grid, filter),
        split(job, out.channels, taps.count == 1 ? 6 : 1, out.channels) {}

  Index run(const Norm& norm, void* mean, void* var) {
    bool packs = P > 1 || filter.input_stride != 1;
    tap_stride = packs ? round_up(ceil_div(x.channels, P), L) : filter.tap_stride;
    output_stride = packs ? tap_stride * taps.count : filter.output_stride;

    Arena arena(job);
    Word* packed = arena.take<Word>(packs ? out.channels * output_stride : 0);
    affine = arena.take<Affine<R>>(x.channels);
    auto* moments = arena.take<Moments>(split.tile_parts * out.channels);
    staged = arena.take_private<Word>(ceil_div(std::min(kChunk, x.channels), P) *
                                      taps.staged_stride());
    sums = arena.take_private<R>(kDirect ? 0 : taps.strip * split.widest() * kTile);
    if (arena.lacking()) return arena.lacking();

    weights = packs ? packed : static_cast<const Word*>(filter.data);
    fill_affine(norm, x.channels, affine);
#pragma omp parallel num_threads(job.threads)
    {
      if (packs) {
#pragma omp for
        for (Index o = 0; o < out.channels; ++o) pack_weights(o, packed + o * output_stride);
      }
#pragma omp for schedule(static) nowait
      for (Index part = 0; part < split.parts(); ++part)
        run_part(split.tiles(part), split.channels(part),
                 mean ? moments + split.tile_part(part) * out.channels : nullptr);
    }
    if (mean) write_statistics<R>(moments, split.tile_parts, out.channels, mean, var);
    return 0;
  }

 private:
  void pack_weights(Index output, Word* to) const {
    for (Index tap = 0; tap < taps.count; ++tap, to += tap_stride) {
      const R* from =
          static_cast<const R*>(filter.data) + output * filter.output_stride + tap * filter.tap_stride;
      if (Index stride = filter.input_stride; stride == 1)
        pack_row<Math>(x.channels, [=](Index c) { return from[c]; }, to);
      else
        pack_row<Math>(x.channels, [=](Index c) { return from[c * stride]; }, to);
    }
  }

  void run_part(Range tiles, Range outputs, Moments* moments) const {
    if (moments) std::fill(moments + outputs.begin, moments + outputs.end, Moments{});
    Index measured = tiles.begin;
    for (Index first = tiles.begin; first < tiles.end; first += taps.strip) {
      Range strip{first, std::min(first + taps.strip, tiles.end)};
      for (Index c = 0; c < x.channels; c += kChunk) {
        stage(strip, chunk(c));
        for (Index tile = strip.begin; tile < strip.end; ++tile)
          convolve(strip, tile, chunk(c), outputs);
      }
      write(strip, outputs);
      if (moments && (strip.end - measured >= Moments::kTiles || strip.end == tiles.end)) {
        for (Index o = outputs.begin; o < outputs.end; ++o)
          moments[o].measure<S>(grid, out, {measured, strip.end}, o);
        measured = strip.end;
      }
    }
  }

  Range chunk(Index first) const { return {first, std::min(first + kChunk, x.channels)}; }

  // Activates a strip and its halos into rows that run on across tiles.
  void stage(Range strip, Range inputs) const {
    const Index stride = taps.staged_stride();
    Word* corner = staged.mine();
    for (Index t = strip.begin - taps.halo; t < strip.end + taps.halo; ++t, corner += kTile) {
      bool exists = t >= 0 && t < split.tile_count;
      Word* to = corner;
      for (Index c = inputs.begin; c < inputs.end; c += P, to += stride) {
        if (!exists) {
          std::fill_n(to, kTile, Word{});
          continue;
        }
        // An odd last channel pairs with itself, under a weight of zero.
        Affine<R> affines[P];
        const S* rows[P];
        UNROLL for (int j = 0; j < P; ++j) {
          Index channel = std::min(c + j, inputs.end - 1);
          affines[j] = affine[channel], rows[j] = x.row<S>(t, channel);
        }
        UNROLL for (int i = 0; i < kTile; i += L) {
          Vec<R> y[P];
          UNROLL for (int j = 0; j < P; ++j) y[j] = affines[j].activate(load(rows[j] + i));
          store(to + i, Math::pack(y));
        }
      }
    }
  }

  void convolve(Range strip, Index tile, Range inputs, Range outputs) const {
    const Index depth = ceil_div(inputs.size(), P), place = tile - strip.begin;
    // While this chunk is multiplied, fetch the next one to be staged.
    bool more = inputs.end < x.channels;
    Range next = chunk(more ? inputs.end : 0);
    Index next_tile = std::min(more ? tile : tile + taps.strip + taps.halo, split.tile_count - 1);
    Ahead ahead = fetch_during<Math>(x.row<S>(next_tile, next.begin), next.size() * kTile * sizeof(S),
                                     outputs.size(), kTile, depth * taps.count);

    uint64_t lanes[kMostTaps];
    taps.find_lanes(tile, lanes);
    bool add = inputs.begin > 0;
    for (Index tap = 0; tap < taps.count; ++tap) {
      if (!lanes[tap]) continue;
      Product<Math> product{
          weights + outputs.begin * output_stride + tap * tap_stride + inputs.begin / P,
          output_stride,
          staged.mine() + (place + taps.halo) * kTile + taps.shift(tap),
          taps.staged_stride(),
          sums_of(tile, place, outputs),
          kTile,
          depth,
          add,
          lanes[tap]};
      multiply(product, outputs.size(), grid.filled(tile), ahead);
      add = true;
    }
  }

  R* sums_of(Index tile, Index place, Range outputs) const {
    return kDirect ? out.row<R>(tile, outputs.begin) : sums.mine() + place * outputs.size() * kTile;
  }

  // Rounds the sums into `out`, and clears the vectors past the last position.
  void write(Range strip, Range outputs) const {
    for (Index tile = strip.begin; tile < strip.end; ++tile) {
      const Index filled = grid.filled(tile);
      if (kDirect && filled == kTile) continue;
      const R* from = sums_of(tile, tile - strip.begin, outputs);
      S* to = out.row<S>(tile, outputs.begin);
      for (Index o = 0; o < outputs.size(); ++o, from += kTile, to += kTile)
        UNROLL for (int i = 0; i < kTile; i += L)
          store(to + i, i < filled ? load(from + i) : Vec<R>{});
    }
  }

  const Job& job;
  const Grid& grid;
  const View x;
  const Filter filter;
  const View out;
  const Taps taps;
  const Split split;
  const Word* weights;  // [outputs][taps][inputs / P]
  Index output_stride, tap_stride;
  Affine<R>* affine;
  Arena::Private<Word> staged;  // [kChunk / P][halo + strip + halo]
  Arena::Private<R> sums;       // [strip][outputs][kTile]
};
