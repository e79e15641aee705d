// All gradients of conv(activation(norm(x))), in one pass over x.
//
// For each tile the output's gradient is unfolded into `columns`, one row for each tap and output.
// Any filter then works as a 1x1 one:
//   d activation = weights^T * columns        d weights^T += activation * columns^T
#pragma once

#include "filter.h"
#include "norm.h"
#include "squares_backward.h"
#ifdef SKIPS_ZEROS
#include "sparse/backward.h"
#endif

template <class S>
class ConvBackward {
  using Math = MathOf<S>;
  using R = RealOf<S>;
  using Word = typename Math::Word;
  static constexpr int L = kLanes<R>, P = Math::kPack;
  static constexpr Index kStrip = 8;
  static constexpr Index kChunk = 4 * kRows;     // input channels in flight
  static constexpr Index kCachedSums = 1 << 16;  // weight gradients that one part keeps in cache

 public:
  // How many outputs one pass has scratch for.
  static Index most_outputs(const Job& job, const Filter& filter) {
    const Taps taps(job.grid, filter, kStrip);
    const Index staged = taps.count > 1 ? taps.staged_stride() : 0;
    return kScratchBytes * 3 / 4 / ((staged + 2 * taps.count * kTile) * sizeof(R));
  }

  // A pass that `continues` another adds to its sums and to the norm's gradients.
  ConvBackward(const Job& job, const Filter& filter, const Pending& grad, const Pending& into,
               bool add, bool continues)
      : job(job), grid(job.grid), filter(filter), grad(grad), into(into), add(add || continues),
        continues(continues), taps(grid, filter, kStrip), inputs(into.sums.channels),
        outputs(grad.sums.channels), rows(taps.count * outputs), padded_rows(round_up(rows, L)),
        weight_stride(round_up(ceil_div(rows, P), L)), turned_stride(odd_lines(padded_rows)) {}

  // `filter_grad` has the filter's strides, and may be null.
  Index run(const Norm& norm, R* filter_grad, const NormGrads& norm_grads) {
    Arena arena(job);
    staged = arena.take_private<R>(taps.count > 1 ? outputs * taps.staged_stride() : 0);
    columns = arena.take_private<R>(padded_rows * kTile);
    paired = arena.take_private<Word>(P > 1 ? padded_rows / P * kTile : 0);
    turned = arena.take_private<Word>(kTile / P * turned_stride);
    split = Split(job, inputs, 10, std::max<Index>(128, kCachedSums / rows),
                  sizeof(GradSums<R>) + padded_rows * sizeof(R),
                  kScratchBytes - arena.used() / job.threads.count);
    auto* offsets = arena.take<Index>(rows);
    weights = arena.take<Word>(inputs * weight_stride);
    affine = arena.take<Affine<R>>(inputs);
    totals = arena.take<GradSums<R>>(split.tile_parts * inputs);
    weight_sums = filter_grad ? arena.take<R>(split.tile_parts * inputs * padded_rows) : nullptr;
    if (arena.lacking()) return arena.lacking();

    for (Index j = 0; j < rows; ++j)
      offsets[j] = j / outputs * filter.tap_stride + j % outputs * filter.output_stride;
    fill_affine(norm, inputs, affine);
    act = norm.activation;
    Team::run(job.threads, [&](Team& team) {
      team.each_small(inputs, [&](Index c) {
        const R* from = static_cast<const R*>(filter.data) + c * filter.input_stride;
        pack_row<Math>(rows, [=](Index j) { return from[offsets[j]]; }, weights + c * weight_stride);
      });
      team.each(split.parts(), [&](Index part) {
        run_part(split.tiles(part), split.channels(part), split.tile_part(part) * inputs);
      });
      team.each_small(inputs, [&](Index c) {
        write_norm_grads(totals, split.tile_parts, c, grid, norm, affine[c].scale, into, norm_grads,
                         continues);
        if (filter_grad) write_filter_grad(c, offsets, filter_grad);
      });
    });
    return 0;
  }

 private:
  // `base` is where this part's own row of partial sums starts, in channels.
  void run_part(Range tiles, Range channels, Index base) const {
    std::fill_n(totals + base + channels.begin, channels.size(), GradSums<R>{});
    std::fill(columns.mine() + rows * kTile, columns.mine() + padded_rows * kTile, R{});
    for (Index first = tiles.begin; first < tiles.end; first += taps.strip) {
      Range strip{first, std::min(first + taps.strip, tiles.end)};
      if (taps.count > 1) stage(strip);
      for (Index tile = strip.begin; tile < strip.end; ++tile) {
        unfold(tile, tile - strip.begin);
        if (weight_sums) turn();
        const Word* words = pair_rows();
        for (Index c = channels.begin; c < channels.end; c += kChunk)
          run_chunk(tile, channels, c, words, base, tile > tiles.begin);
      }
    }
  }

  // Finishes the gradient of a strip and its margins into rows that run on across tiles.
  void stage(Range strip) const {
    const Index stride = taps.staged_stride();
    taps.each_band(strip, kTile, [&](Index begin, Index end, Index offset) {
      for (Index t = begin / kTile; t * kTile < end; ++t) {
        R* to = staged.mine() + (t * kTile + offset);
        for (Index o = 0; o < outputs; ++o) finish_row<S>(grad, t, o, kAllLanes, to + o * stride);
      }
    });
  }

  void unfold(Index tile, Index place) const {
    uint64_t lanes[kMostTaps];
    taps.find_lanes(tile, lanes);
    R* to = columns.mine();
    if (taps.count == 1) {
      for (Index o = 0; o < outputs; ++o) finish_row<S>(grad, tile, o, lanes[0], to + o * kTile);
      return;
    }
    const Index stride = taps.staged_stride();
    for (Index tap = 0; tap < taps.count; ++tap) {
      const R* from = staged.mine() + place * kTile + taps.place(taps.mirror(tap));
      const uint64_t inside = lanes[taps.mirror(tap)];
      for (Index o = 0; o < outputs; ++o, to += kTile)
        UNROLL for (int i = 0; i < kTile; i += L)
          store(to + i, keep_lanes<R>(load(from + o * stride + i), inside >> i));
    }
  }

  // The columns as words whose values are neighbouring rows.
  const Word* pair_rows() const {
    if constexpr (P == 1) {
      return columns.mine();
    } else {
      const R* from = columns.mine();
      Word* to = paired.mine();
      for (Index j = 0; j < rows; j += P, from += P * kTile, to += kTile)
        UNROLL for (int i = 0; i < kTile; i += L) {
          Vec<R> v[P];
          UNROLL for (int k = 0; k < P; ++k) v[k] = load(from + k * kTile + i);
          store(to + i, Math::pack(v));
        }
      return paired.mine();
    }
  }

  // The columns transposed, as words whose values are positions one vector apart.
  void turn() const {
    const R* from = columns.mine();
    Word* to = turned.mine();
    const Index stride = turned_stride;
    for (Index j = 0; j < padded_rows; j += L)
      for (int i = 0; i < kTile; i += L * P) {
        Vec<Word> square[L];
        UNROLL for (int r = 0; r < L; ++r) {
          Vec<R> v[P];
          UNROLL for (int k = 0; k < P; ++k) v[k] = load(from + (j + r) * kTile + i + k * L);
          square[r] = Math::pack(v);
        }
        transpose<Word>(square);
        UNROLL for (int r = 0; r < L; ++r) store(to + (i / P + r) * stride + j, square[r]);
      }
  }

  void run_chunk(Index tile, Range channels, Index first, const Word* words, Index base,
                 bool add_weights) const {
    const Index count = std::min(kChunk, channels.end - first), depth = ceil_div(rows, P);
    // While this chunk is multiplied, fetch the next one's values and sums.
    bool more = first + count < channels.end;
    Index next = more ? first + count : channels.begin;
    Index next_tile = std::min(more ? tile : tile + 1, split.tile_count - 1);
    Index ahead_values = std::min(kChunk, channels.end - next) * kTile;

    alignas(64) R incoming[kChunk * kTile];
    alignas(64) Word activation[kChunk * kTile / P];
    Ahead ahead = fetch_during<Math>(into.values.row<S>(next_tile, next), ahead_values * sizeof(S),
                                     count, kTile, depth);
    multiply<Math>({weights + first * weight_stride, weight_stride, words, kTile, incoming, kTile,
                    depth, false},
                   count, kTile, ahead);

    if (taps.count == 1 && tile + 1 < split.tile_count)
      fetch_grad(tile + 1, (first - channels.begin) * outputs / channels.size(),
                 (first + count - channels.begin) * outputs / channels.size());

    const S* values = into.values.row<S>(tile, first);
    R* sums = into.sums.row<R>(tile, first);
    act.specialise([&](auto relu) {
      for (Index c = 0; c < count; ++c) {
        Vec<R> y[kTile / L];
        absorb<relu()>(values + c * kTile, affine[first + c], act, incoming + c * kTile, add,
                       sums + c * kTile, totals[base + first + c], y);
        UNROLL for (int i = 0; i < kTile / P; i += L)
          store(activation + c * kTile / P + i, Math::pack(y + i / L * P));
      }
    });
    if (!weight_sums) return;

    ahead = fetch_during<Math>(into.sums.row<R>(next_tile, next), ahead_values * sizeof(R), count,
                               padded_rows, kTile / P);
    multiply<Math>({activation, kTile / P, turned.mine(), turned_stride,
                    weight_sums + (base + first) * padded_rows, padded_rows, kTile / P, add_weights},
                   count, padded_rows, ahead);
  }

  INLINE void fetch_grad(Index tile, Index first, Index last) const {
    for (Index i = first * kTile; i < last * kTile; i += 64 / sizeof(R)) {
      __builtin_prefetch(grad.sums.row<R>(tile, 0) + i, 0, 2);
      __builtin_prefetch(grad.values.row<S>(tile, 0) + i, 0, 2);
    }
  }

  void write_filter_grad(Index c, const Index* offsets, R* out) const {
    R* total = weight_sums + c * padded_rows;
    for (Index part = 1; part < split.tile_parts; ++part)
      for (Index j = 0; j < padded_rows; j += L)
        store(total + j, load(total + j) + load(total + part * inputs * padded_rows + j));
    out += c * filter.input_stride;
    for (Index j = 0; j < rows; ++j) out[offsets[j]] = total[j];
  }

  const Job& job;
  const Grid& grid;
  const Filter filter;
  const Pending grad, into;
  const bool add, continues;
  const Taps taps;
  const Index inputs, outputs, rows, padded_rows, weight_stride, turned_stride;
  Split split;
  Word* weights;  // [inputs][rows / P]
  Affine<R>* affine;
  Activation act;
  GradSums<R>* totals;          // [tile parts][inputs]
  R* weight_sums;               // [tile parts][inputs][padded rows]
  Arena::Private<R> staged;     // [outputs][staged stride]
  Arena::Private<R> columns;    // [padded rows][kTile]
  Arena::Private<Word> paired;  // [padded rows / P][kTile]
  Arena::Private<Word> turned;  // [kTile / P][padded rows]
};

template <class S, class R = RealOf<S>>
Index conv_backward(const Job& job, const Norm& norm, const Filter& filter, const Pending& grad,
                    const Pending& into, bool add, void* filter_grad, const NormGrads& norm_grads) {
#ifdef SKIPS_ZEROS
  if constexpr (std::is_same_v<MathOf<S>, Fma<float>>)
    if (sparse::Backward<S>::suits(job, into.values, norm, filter, grad.sums.channels))
      return sparse::Backward<S>(job, filter, grad, into, add).run(norm, static_cast<R*>(filter_grad), norm_grads);
#endif
  if constexpr (std::is_same_v<S, R>) {
    if (SquaresBackward<R, 1, 16> squares(job, filter, grad, into, add); squares.suits())
      return squares.run(norm, static_cast<R*>(filter_grad), norm_grads);
    if (SquaresBackward<R, 1, 48> squares(job, filter, grad, into, add); squares.suits())
      return squares.run(norm, static_cast<R*>(filter_grad), norm_grads);
    if (SquaresBackward<R, 3, 48> squares(job, filter, grad, into, add); squares.suits())
      return squares.run(norm, static_cast<R*>(filter_grad), norm_grads);
  }

  // Every gradient is a sum over the outputs, so a wide convolution goes some outputs at a time.
  const Index outputs = grad.sums.channels;
  const Index passes = ceil_div(outputs, ConvBackward<S>::most_outputs(job, filter));
  auto run = [&](const Job& job, Index pass) {
    const Range some = share(outputs, passes, pass);
    auto from = [&](void* all, Index stride = 1) {
      return all ? static_cast<R*>(all) + some.begin * stride : nullptr;
    };
    Filter part = filter;
    part.data = from(filter.data, filter.output_stride);
    const Pending own{{grad.sums.row<R>(0, some.begin), grad.sums.tile_stride, some.size()},
                      {grad.values.row<S>(0, some.begin), grad.values.tile_stride, some.size()},
                      from(grad.mean), from(grad.p), from(grad.q)};
    return ConvBackward<S>(job, part, own, into, add, pass > 0)
        .run(norm, from(filter_grad, filter.output_stride), norm_grads);
  };
  // No pass may write before all are sure of their scratch. They come in two sizes, at the ends.
  Job asking = job;
  asking.scratch_bytes = 0;
  const Index wanted = passes > 1 ? std::max(run(asking, 0), run(asking, passes - 1)) : 0;
  if (wanted > job.scratch_bytes) return wanted;
  for (Index pass = 0; pass < passes; ++pass)
    if (Index lacking = run(job, pass)) return lacking;
  return 0;
}
