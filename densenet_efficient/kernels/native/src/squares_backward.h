// All gradients of a 3x3 or 3x3x3 conv(activation(norm(x))), by Winograd's F(2x2, 3x3).
//
// For each square of x, the 4x4 gradients around it are spread into 16 planes G. Those serve both
// products, and x needs no margin. With U the transformed, mirrored filter, in each plane:
//   d activation = collect(G * U)        dU += G^T * expand(activation)
// The transforms need vectors along channels, so a band of rows is transposed on the way in and out.
//
// A 3x3x3 filter has three Slices. The gradients in the slices before, at and after a square lie
// side by side in G, as if they were three times the outputs. Each column of G is a "term".
#pragma once

#include <numeric>

#include "filter.h"
#include "norm.h"
#include "squares.h"

template <class R, int Slices, Index MostOutputs>
class SquaresBackward {
  static constexpr int L = kLanes<R>;
  static constexpr Index kWidth = 64;        // input channels in a task
  static constexpr Index kMostTerms = Slices * MostOutputs;
  static constexpr Index kChunk = 32;        // squares multiplied at once
  static constexpr Index kBand = 56;         // squares transposed at once, at least
  static constexpr Index kGradPlane = odd_lines(kChunk * kMostTerms);

 public:
  SquaresBackward(const Job& job, const Filter& filter, const Pending& grad, const Pending& into,
                  bool add)
      : job(job), filter(filter), grad(grad), into(into), add(add), inputs(into.sums.channels),
        outputs(grad.sums.channels), terms(Slices * outputs), even_terms(round_up(terms, 2)),
        padded_inputs(round_up(inputs, L)), height(job.grid.size[1]), width(job.grid.size[2]),
        squares{job.grid.batch * job.grid.size[0], {1, ceil_div(height, 2), ceil_div(width, 2)}},
        rows(squares.batch * squares.size[1]), band_rows(ceil_div(kBand, squares.size[2])),
        panels(ceil_div(inputs, kWidth)),
        shares(job.threads.count / std::gcd(job.threads.count, panels)), parts(shares) {}

  // Whether this is the faster way, and fits in the scratch.
  bool suits() {
    const bool usual = filter.size[0] == Slices && filter.size[1] == 3 && filter.size[2] == 3 &&
                       filter.dilation[1] == 1 && filter.dilation[2] == 1;
    if (!usual || inputs < 32 || outputs > MostOutputs || std::min(height, width) < 4) return false;
    if (rows < parts || squares.positions() < kChunk * 2) return false;
    Job asking = job;
    asking.scratch_bytes = 0;
    Arena arena(asking);
    take_scratch(arena);
    const Index weights_and_sums = 2 * inputs * terms * 9 * sizeof(R);
    const Index spare = job.threads.count * kScratchBytes + weights_and_sums - arena.used();
    const Index part_bytes = padded_inputs * (16 * even_terms * sizeof(R) + sizeof(Totals));
    taper = Taper(job, rows / shares, 4 * band_rows, 1 + spare / (shares * part_bytes));
    parts = shares * taper.pieces;
    return spare >= 0;
  }

  Index run(const Norm& norm, R* filter_grad, const NormGrads& norm_grads) {
    Arena arena(job);
    take_scratch(arena);
    if (arena.lacking()) return arena.lacking();

    if (!filter_grad) weight_sums = nullptr;
    fill_affine(norm, inputs, affine);
    std::fill(affine + inputs, affine + padded_inputs, Affine<R>{});
    act = norm.activation;
    const Index vectors = padded_inputs / L;
    Team::run(job.threads, [&](Team& team) {
      team.each_small(vectors * terms, [&](Index i) { weigh(i / terms * L, i % terms); });
      team.each(parts * panels, [&](Index task) { run_task(task % parts, task / parts); });
      team.each_small(vectors * terms, [&](Index i) {
        const Index first = i / terms * L;
        if (filter_grad) write_filter_grad(first, i % terms, filter_grad);
        for (Index c = first; i % terms == 0 && c < std::min(first + L, inputs); ++c) {
          double s0 = 0, s1 = 0;
          for (Index part = 0; part < parts; ++part)
            s0 += totals[part * padded_inputs + c].s0, s1 += totals[part * padded_inputs + c].s1;
          write_norm_grads<R>(s0, s1, c, job.grid, norm, affine[c].scale, into, norm_grads, false);
        }
      });
    });
    return 0;
  }

 private:
  struct Totals {
    double s0, s1;
  };

  // Memory that the next band reads, fetched a few lines at each step of this band's products.
  struct Upcoming {
    struct Span {
      const char *at, *end;
    } spans[48];
    Index count = 0, next = 0, lines = 0;

    void add(const View& view, Range positions, Range channels) {
      for (Index t = positions.begin / kTile; t * kTile < positions.end && count < 48; ++t) {
        const auto* from = reinterpret_cast<const char*>(view.row<R>(t, channels.begin));
        spans[count++] = {from, from + channels.size() * kTile * sizeof(R)};
        lines += channels.size() * kTile * sizeof(R) / 64;
      }
    }
    INLINE void fetch() {
      if (next == count) return;
      const char *at = spans[next].at, *end = at + std::min<Index>(lines * 64, spans[next].end - at);
      for (; at < end; at += 64) __builtin_prefetch(at, 0, 3);
      spans[next].at = end, next += end == spans[next].end;
    }
  };

  void take_scratch(Arena& arena) {
    const Index band = 2 * band_rows * width + 2 * L, widest = std::min(kWidth, padded_inputs);
    weights = arena.take<R>(16 * even_terms * padded_inputs);
    weight_sums = arena.take<R>(parts * 16 * even_terms * padded_inputs);
    affine = arena.take<Affine<R>>(padded_inputs);
    totals = arena.take<Totals>(parts * padded_inputs);
    band_values = arena.take_private<R>(band * widest);
    band_grads = arena.take_private<R>(Slices * grads_size());
    grad_planes = arena.take_private<R>(16 * kGradPlane);
    planes = arena.take_private<R>(16 * odd_lines(kChunk * widest));
  }

  // One slice's gradients around a band.
  Index grads_size() const { return ((2 * band_rows + 2) * width + 2 * L) * round_up(outputs, L); }

  // Some positions with a row before and after them, in the slice that a term reads.
  Range around(Range band, int slice) const {
    const Index shift = reach(slice) * height * width, end = job.grid.positions();
    return {std::clamp<Index>(band.begin + shift - width, 0, end),
            std::clamp<Index>(band.end + shift + width, 0, end)};
  }

  Index reach(int slice) const {
    return (slice - Slices / 2) * std::min(filter.dilation[0], job.grid.size[0]);
  }

  // A panel's channels, padded to whole vectors.
  Range channels_of(Index panel) const {
    return {panel * kWidth, std::min((panel + 1) * kWidth, padded_inputs)};
  }

  // The first position of a row of squares.
  Index start_of(Index row) const {
    return (row / squares.size[1] * height + row % squares.size[1] * 2) * width;
  }

  // Where plane 0 of U, or of its sums, has some channels. They are [panels][16][terms][width].
  Index weight_offset(Index c, Index term, Index& plane_stride) const {
    const Range panel = channels_of(c / kWidth);
    plane_stride = even_terms * panel.size();
    return 16 * even_terms * panel.begin + term * panel.size() + c - panel.begin;
  }

  R* tap_of(void* data, Index term, Index c, int i, int j) const {
    return static_cast<R*>(data) + term % outputs * filter.output_stride + c * filter.input_stride +
           (9 * (Slices - term / outputs) - 1 - 3 * i - j) * filter.tap_stride;
  }

  void weigh(Index c, Index term) const {
    Vec<R> half[3][4];
    auto four = [](Vec<R> a, Vec<R> b, Vec<R> c, Vec<R>* to) {
      to[0] = a, to[1] = (a + c + b) / 2, to[2] = (a + c - b) / 2, to[3] = c;
    };
    for (int i = 0; i < 3; ++i) {
      Vec<R> taps[3] = {};
      for (int j = 0; j < 3; ++j) {
        const R* from = tap_of(filter.data, term, c, i, j);
        if (filter.input_stride == 1 && c + L <= inputs)
          taps[j] = load(from);
        else
          for (Index k = 0; k < std::min<Index>(L, inputs - c); ++k)
            taps[j][k] = from[k * filter.input_stride];
      }
      four(taps[0], taps[1], taps[2], half[i]);
    }
    Index stride;
    R* to = weights + weight_offset(c, term, stride);
    for (int j = 0; j < 4; ++j) {
      Vec<R> column[4];
      four(half[0][j], half[1][j], half[2][j], column);
      for (int i = 0; i < 4; ++i) store(to + (4 * i + j) * stride, column[i]);
    }
  }

  // The transpose of `weigh`, on the sum of the parts.
  void write_filter_grad(Index c, Index term, R* out) const {
    Index stride;
    const R* from = weight_sums + weight_offset(c, term, stride);
    Vec<R> sums[16] = {}, half[4][3];
    for (Index part = 0; part < parts; ++part)
      UNROLL for (int plane = 0; plane < 16; ++plane)
        sums[plane] += load(from + part * 16 * even_terms * padded_inputs + plane * stride);
    auto three = [](Vec<R> a, Vec<R> b, Vec<R> c, Vec<R> d, Vec<R>* to) {
      to[0] = a + (b + c) / 2, to[1] = (b - c) / 2, to[2] = (b + c) / 2 + d;
    };
    for (int i = 0; i < 4; ++i)
      three(sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3], half[i]);
    for (int j = 0; j < 3; ++j) {
      Vec<R> taps[3];
      three(half[0][j], half[1][j], half[2][j], half[3][j], taps);
      for (int i = 0; i < 3; ++i) {
        R* to = tap_of(out, term, c, i, j);
        if (filter.input_stride == 1 && c + L <= inputs)
          store(to, taps[i]);
        else
          for (Index k = 0; k < std::min<Index>(L, inputs - c); ++k)
            to[k * filter.input_stride] = taps[i][k];
      }
    }
  }

  void run_task(Index part, Index panel) const {
    const Range mine = taper.piece(share(rows, shares, part / taper.pieces), part % taper.pieces);
    const Range channels = channels_of(panel);
    const Range real{channels.begin, std::min(channels.end, inputs)};
    const Index across = squares.size[2], span = channels.size(), end = job.grid.positions();
    const Index offset = 16 * even_terms * channels.begin, weight_plane = even_terms * span;
    const Index plane_stride = odd_lines(kChunk * span), grad_stride = round_up(outputs, L);
    R* const sums = weight_sums ? weight_sums + part * 16 * even_terms * padded_inputs : nullptr;
    R *const values = band_values.mine(), *const grads = band_grads.mine();
    R *const g = grad_planes.mine(), *const m = planes.mine();
    Totals* const own = totals + part * padded_inputs;
    std::fill(own + channels.begin, own + channels.end, Totals{});

    for (Index row = mine.begin, last; row < mine.end; row = last) {
      last = std::min(row + band_rows, mine.end);
      const Range band{start_of(row), start_of(last)};
      turn_in(band, real, values, span, [&](Index t, Index c, Index i) ALWAYS {
        return load(into.values.row<R>(t, c) + i);
      });
      Index origins[Slices];  // where position 0 would lie in `grads`, in each slice's terms
      for (int slice = 0; slice < Slices; ++slice) {
        const Range read = around(band, slice);
        turn_in(read, {0, outputs}, grads + slice * grads_size(), grad_stride,
                [&](Index t, Index o, Index i) ALWAYS {
                  return Finisher<R>(grad, o)(load(grad.sums.row<R>(t, o) + i),
                                              load(grad.values.row<R>(t, o) + i));
                });
        origins[slice] = slice * grads_size() +
                         (reach(slice) * height * width - read.begin / L * L) * grad_stride;
      }

      const Index count = (last - row) * across, chunks = ceil_div(count, kChunk);
      const Range next{band.end, start_of(std::min(last + band_rows, mine.end))};
      Upcoming upcoming;
      upcoming.add(into.sums, band, real);
      upcoming.add(into.values, next, real);
      for (const View& view : {grad.sums, grad.values})
        upcoming.add(view, {around(band, Slices - 1).end, around(next, Slices - 1).end}, {0, outputs});
      const Index steps = 16 * ceil_div(span, kCols * L) * (count + chunks * terms) / 6;
      upcoming.lines = upcoming.lines / steps + 2;

      for (Index chunk = 0; chunk < chunks; ++chunk) {
        const Range some = share(count, chunks, chunk);
        Square places[kChunk];
        Cursor at(squares, row * across + some.begin);
        for (Index i = 0; i < some.size(); ++i, at.advance()) {
          const Index top = 2 * at.at[1], left = 2 * at.at[2];
          const Index first = (at.image * height + top) * width + left;
          places[i] = {(first - band.begin / L * L) * span, left + 1 < width, top + 1 < height};
          const unsigned cells = cells_inside(top - 1, left - 1, height, width);
          // In order, since a slice's last vector may spill into the next one's terms.
          for (int slice = 0; slice < Slices; ++slice) {
            const Index depth = job.grid.size[0];
            const bool inside = Slices == 1 || uint64_t(at.image % depth + reach(slice)) < uint64_t(depth);
            spread_square<R>({grads, origins[slice] + (first - width - 1) * grad_stride, grad_stride,
                              width * grad_stride, inside ? cells : 0},
                             {0, outputs}, g + i * kMostTerms + slice * outputs, kGradPlane);
          }
        }
        for (Index plane = 0; plane < 16; ++plane)
          multiply<false>(g + plane * kGradPlane, weights + offset + plane * weight_plane,
                          m + plane * plane_stride, some.size(), span, terms, false, upcoming);
        act.specialise([&](auto relu) {
          for (Index c = 0; c < span; c += L)
            absorb<relu()>(places, some.size(), channels.begin + c, values + c, span, m + c, own);
        });
        for (Index plane = 0; sums && plane < 16; ++plane)
          multiply<true>(g + plane * kGradPlane, m + plane * plane_stride,
                         sums + offset + plane * weight_plane, terms, span, some.size(),
                         row > mine.begin || chunk > 0, upcoming);
      }
      turn_out(band, real, values, span);
    }
    if (mine.end == rows && !add && end % kTile)
      for (Index c = real.begin; c < real.end; ++c)
        std::fill_n(into.sums.row<R>(end / kTile, c) + end % kTile, kTile - end % kTile, R{});
  }

  // Transposes read(tile, channel, lane) into rows of `stride`, from the positions' first vector on.
  template <class Read>
  static INLINE void turn_in(Range positions, Range channels, R* to, Index stride, Read read) {
    for (Index c = channels.begin; c < channels.end; c += L, to += L) {
      R* rows = to;
      for (Index m = positions.begin / L * L; m < positions.end; m += L, rows += L * stride) {
        Vec<R> square[L];
        const Index tile = uint64_t(m) / kTile, lane = uint64_t(m) % kTile;
        UNROLL for (int r = 0; r < L; ++r)
          square[r] = c + r < channels.end ? read(tile, c + r, lane) : Vec<R>{};
        transpose<R>(square);
        UNROLL for (int r = 0; r < L; ++r) store(rows + r * stride, square[r]);
      }
    }
  }

  // The way back, into the sums. Another thread may own the other lanes of a vector at either end.
  void turn_out(Range positions, Range channels, const R* from, Index stride) const {
    const bool add = this->add;
    for (Index c = channels.begin; c < channels.end; c += L, from += L) {
      const R* rows = from;
      for (Index m = positions.begin / L * L; m < positions.end; m += L, rows += L * stride) {
        R* to = into.sums.row<R>(m / kTile, c) + m % kTile;
        if (m >= positions.begin && m + L <= positions.end) {
          Vec<R> square[L];
          UNROLL for (int r = 0; r < L; ++r) square[r] = load(rows + r * stride);
          transpose<R>(square);
          UNROLL for (int r = 0; r < L; ++r, to += kTile)
            if (c + r < channels.end) store(to, add ? load(to) + square[r] : square[r]);
          continue;
        }
        const Range lanes{std::max<Index>(positions.begin - m, 0), std::min<Index>(positions.end - m, L)};
        for (Index r = 0; r < std::min<Index>(L, channels.end - c); ++r, to += kTile)
          for (Index i = lanes.begin; i < lanes.end; ++i)
            to[i] = rows[i * stride + r] + (add ? to[i] : 0);
      }
    }
  }

  struct Square {
    Index offset;     // in the band
    bool wide, tall;  // whether its second column and row are in the image
  };

  // For one vector of channels: takes the planes' sums back through the activation and the scale,
  // in place of the values, and leaves the expanded activation in the planes.
  template <bool Relu>
  void absorb(const Square* places, Index count, Index channel, R* values, Index span, R* planes,
              Totals* own) const {
    const Index plane_stride = odd_lines(kChunk * span), down = width * span;
    Vec<R> mean, scale, shift, s0{}, s1{};
    for (int i = 0; i < L; ++i) {
      const Affine<R>& one = affine[channel + i];
      mean[i] = one.mean, scale[i] = one.scale, shift[i] = one.shift;
    }
    for (Index s = 0; s < count; ++s, planes += span) {
      const Square place = places[s];
      const bool inside[4] = {true, place.wide, place.tall, place.wide && place.tall};
      R* const first = values + place.offset;
      R* const at[4] = {first, first + span, first + down, first + down + span};
      Vec<R> g[4], centred[4], y[4];
      collect_square<R>(planes, plane_stride, g);
      UNROLL for (int i = 0; i < 4; ++i) {
        centred[i] = load(inside[i] ? at[i] : at[0]) - mean;
        y[i] = scale * centred[i] + shift;
      }
      if constexpr (Relu) {
        act.apply<R, true, 4>(y);
        UNROLL for (int i = 0; i < 4; ++i) g[i] = y[i] <= 0 ? Vec<R>{} : g[i];
      } else {
        act.apply_other<R, true>(y, g, 4);
      }
      UNROLL for (int i = 0; i < 4; ++i) {
        if (inside[i])
          s0 += g[i], s1 += g[i] * centred[i], store(at[i], scale * g[i]);
        else
          y[i] = Vec<R>{};
      }
      // The transpose of `collect_square`.
      const Vec<R> half[4][2] = {
          {y[0], y[1]}, {y[0] + y[2], y[1] + y[3]}, {y[0] - y[2], y[1] - y[3]}, {-y[2], -y[3]}};
      R* to = planes;
      UNROLL for (int i = 0; i < 4; ++i) {
        const Vec<R> a = half[i][0], b = half[i][1];
        const Vec<R> row[4] = {a, a + b, a - b, -b};
        UNROLL for (int j = 0; j < 4; ++j, to += plane_stride) store(to, row[j]);
      }
    }
    for (int i = 0; i < L; ++i) own[channel + i].s0 += s0[i], own[channel + i].s1 += s1[i];
  }

  // c (+)= g * b, or its transpose times b. The rows of b and c are `span` long. It computes an
  // even number of rows. The sums are too short to bear gemm.h's cost of a call for each block.
  template <bool Transposed>
  static void multiply(const R* g, const R* b, R* c, Index rows, Index span, Index depth, bool add,
                       Upcoming& upcoming) {
    auto columns = [&](Index first, auto cols) {
      for (Index row = 0, left = round_up(rows, 2); left > 0;) {
        auto block = [&](auto height) ALWAYS {
          upcoming.fetch();
          multiply_block<Transposed, height(), cols()>(g + row * (Transposed ? 1 : kMostTerms),
                                                       b + first, c + row * span + first, span,
                                                       depth, add);
          row += height(), left -= height();
        };
        left == 6 || left > 8 ? block(Count<6>()) : left > 2 ? block(Count<4>()) : block(Count<2>());
      }
    };
    Index first = 0;
    for (; first + kCols * L <= span; first += kCols * L) columns(first, Count<kCols>());
    if (kCols > 3 && span - first == 3 * L) return columns(first, Count<std::min(3, kCols)>());
    if (span - first >= 2 * L) return columns(first, Count<2>());
    if (span > first) columns(first, Count<1>());
  }

  template <int N>
  using Count = std::integral_constant<int, N>;

  template <bool Transposed, int Rows, int Cols>
  static INLINE void multiply_block(const R* g, const R* b, R* c, Index span, Index depth, bool add) {
    Vec<R> sums[Rows][Cols];
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < Cols; ++v) sums[r][v] = Vec<R>{};
    do {
      Vec<R> right[Cols];
      UNROLL for (int v = 0; v < Cols; ++v) right[v] = load(b + v * L);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec<R> left = splat(g[Transposed ? r : r * kMostTerms]);
        UNROLL for (int v = 0; v < Cols; ++v) sums[r][v] += left * right[v];
      }
      g += Transposed ? kMostTerms : 1, b += span;
    } while (--depth);
    if (Transposed && add)
      UNROLL for (int r = 0; r < Rows; ++r)
        UNROLL for (int v = 0; v < Cols; ++v) sums[r][v] += load(c + r * span + v * L);
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < Cols; ++v) store(c + r * span + v * L, sums[r][v]);
  }

  const Job& job;
  const Filter filter;
  const Pending grad, into;
  const bool add;
  const Index inputs, outputs, terms, even_terms, padded_inputs, height, width;
  const Grid squares;
  const Index rows, band_rows;  // of squares
  const Index panels, shares;   // the cuts along channels and along rows
  Taper taper;
  Index parts;                  // the pieces of all shares
  R *weights, *weight_sums;     // U, and [parts] of its gradient
  Affine<R>* affine;
  Activation act;
  Totals* totals;                             // [parts][padded inputs]
  Arena::Private<R> band_values, band_grads;  // [positions][channels]
  Arena::Private<R> grad_planes;              // G: [16][kChunk][kMostTerms]
  Arena::Private<R> planes;                   // [16][kChunk][channels]
};
