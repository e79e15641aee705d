// The stem, 16 channels at a time: a convolution of any size and stride, and a norm, activation and
// max pool. Its input has too few channels for layout.h's tiles, so vectors run along the output's
// channels, and every map here is [positions][16].
#pragma once

#include "pool.h"

constexpr int kStemWidth = 16;

// ABI. The input, already padded, and how the convolution walks over it. Strides are in elements.
struct StemInput {
  const void* data;
  Index channels, image_stride, channel_stride;
  Index size[3], tap_stride[3], position_stride[3];
};

template <class R>
class StemConv {
  static constexpr int L = kLanes<R>, W = kStemWidth;
  static constexpr int kWide = std::min(W / L, kCols), kTall = kWide == 1 ? 8 : kRows;
  static constexpr Index kRun = 192;  // positions at once

 public:
  StemConv(const Job& job, const StemInput& x)
      : job(job), grid(job.grid), x(x), taps(x.channels * x.size[0] * x.size[1] * x.size[2]),
        runs(ceil_div(grid.positions(), kRun)), parts(std::min(runs, job.threads.count)) {}

  // `weights` is [taps][16]. `bias`, and the 16 means and variances, may be null.
  Index forward(const R* weights, const R* bias, R* out, R* mean, R* var) {
    Arena arena(job);
    tap_offsets = arena.take<Index>(taps);
    auto* moments = arena.take<Moments>(parts * W);
    if (arena.lacking()) return arena.lacking();

    list_taps();
    std::fill_n(moments, parts * W, Moments{});
    each_run([&](Index part, Index first, Index count, const Index* corners) {
      R* const rows = out + first * W;
      multiply<false>(corners, count, tap_offsets, taps, weights, rows);
      for (Index i = 0; bias && i < count * W; i += L)
        store(rows + i, load(rows + i) + load(bias + i % W));
      if (mean) measure(rows, count, moments + part * W);
    });
    if (mean) write_statistics<R>(moments, parts, W, mean, var);
    return 0;
  }

  // `out` is [taps][16].
  Index filter_grad(const R* grad, R* out) {
    Arena arena(job);
    tap_offsets = arena.take<Index>(taps);
    R* sums = arena.take<R>(parts * taps * W);
    if (arena.lacking()) return arena.lacking();

    list_taps();
    std::fill_n(sums, parts * taps * W, R{});
    each_run([&](Index part, Index first, Index count, const Index* corners) {
      multiply<true>(tap_offsets, taps, corners, count, grad + first * W, sums + part * taps * W);
    });
    for (Index i = 0; i < taps * W; i += L) {
      Vec<R> total{};
      for (Index part = 0; part < parts; ++part) total += load(sums + part * taps * W + i);
      store(out + i, total);
    }
    return 0;
  }

 private:
  void list_taps() const {
    const Grid filter{x.channels, {x.size[0], x.size[1], x.size[2]}};
    Cursor tap(filter, 0);
    for (Index i = 0; i < taps; ++i, tap.advance())
      tap_offsets[i] = offset(tap, x.channel_stride, x.tap_stride);
  }

  static INLINE Index offset(const Cursor& at, Index outer, const Index* strides) {
    return at.image * outer + at.at[0] * strides[0] + at.at[1] * strides[1] + at.at[2] * strides[2];
  }

  // Calls visit(part, first position, count, where each position's first tap lies in the input).
  template <class Visit>
  void each_run(Visit visit) const {
    in_parallel(job.threads, parts, [&](Index part) {
      const Range mine = share(runs, parts, part);
      Cursor at(grid, mine.begin * kRun);
      for (Index run = mine.begin; run < mine.end; ++run) {
        const Index count = std::min(kRun, grid.positions() - run * kRun);
        Index corners[kRun];
        for (Index i = 0; i < count; ++i, at.advance())
          corners[i] = offset(at, x.image_stride, x.position_stride);
        visit(part, run * kRun, count, corners);
      }
    });
  }

  // c[r] (+)= sum over k of x[rows[r] + steps[k]] * b[k]. With positions for rows and taps for
  // steps that is the convolution, and the other way round its weights' gradient.
  template <bool Add>
  void multiply(const Index* rows, Index count, const Index* steps, Index depth, const R* b,
                R* c) const {
    for (Index row = 0; row < count; row += kTall)
      for (int col = 0; col < W; col += kWide * L) {
        const R* a[kTall];
        Vec<R> sums[kTall][kWide];
        UNROLL for (int r = 0; r < kTall; ++r) {
          a[r] = static_cast<const R*>(x.data) + rows[std::min(row + r, count - 1)];
          UNROLL for (int v = 0; v < kWide; ++v) sums[r][v] = Vec<R>{};
        }
        const R* from = b + col;
        for (const Index *step = steps, *end = steps + depth; step < end; ++step, from += W) {
          Vec<R> right[kWide];
          UNROLL for (int v = 0; v < kWide; ++v) right[v] = load(from + v * L);
          UNROLL for (int r = 0; r < kTall; ++r) {
            const Vec<R> left = splat(a[r][*step]);
            UNROLL for (int v = 0; v < kWide; ++v) sums[r][v] += left * right[v];
          }
        }
        UNROLL for (int r = 0; r < kTall; ++r)
          if (row + r < count) UNROLL for (int v = 0; v < kWide; ++v) {
            R* to = c + (row + r) * W + col + v * L;
            store(to, Add ? load(to) + sums[r][v] : sums[r][v]);
          }
      }
  }

  // As Moments::measure, with a channel in each lane.
  static void measure(const R* rows, Index count, Moments* moments) {
    for (int c = 0; c < W; c += L) {
      Vec<R> pivot{}, offsets{}, squares{};
      for (Index i = 0; i < count; ++i) pivot += load(rows + i * W + c);
      pivot /= R(count);
      for (Index i = 0; i < count; ++i) {
        const Vec<R> d = load(rows + i * W + c) - pivot;
        offsets += d, squares += d * d;
      }
      for (int i = 0; i < L; ++i) {
        const double offset = double(offsets[i]) / count;
        moments[c + i].merge({double(count), pivot[i] + offset, squares[i] - offset * offset * count});
      }
    }
  }

  const Job& job;
  const Grid& grid;
  const StemInput x;
  const Index taps, runs, parts;
  Index* tap_offsets;
};

template <class R>
class StemPool {
  static constexpr int L = kLanes<R>, W = kStemWidth, N = W / L;
  using Place = IntOf<R>;  // a position's low bits, which are enough to tell a window's cells apart

 public:
  // The norm's vectors have 16 values each.
  StemPool(const Job& job, const Norm& norm, const Window& window)
      : job(job), grid(job.grid), pooled(window.pooled(grid)), norm(norm), window(window) {
    Affine<R> affine[W];
    fill_affine(norm, W, affine);
    for (int c = 0; c < W; ++c) {
      mean[c / L][c % L] = affine[c].mean;
      scale[c / L][c % L] = affine[c].scale;
      shift[c / L][c % L] = affine[c].shift;
    }
  }

  Index forward(const R* x, R* out) const {
    in_parallel(job.threads, parts(pooled), [&](Index part) {
      each_maximum<false>(x, part, [&](Index at, const Vec<R>* best, auto, auto) ALWAYS {
        UNROLL for (int v = 0; v < N; ++v) store(out + at * W + v * L, best[v]);
      });
    });
    return 0;
  }

  // Overwrites x with its gradient. It spoils `grad`, and `winners` has room for as many.
  Index backward(R* x, R* grad, Place* winners, const NormGrads& out) const {
    Arena arena(job);
    auto* totals = arena.take<double>(parts(pooled) * 2 * W);
    if (arena.lacking()) return arena.lacking();

    std::fill_n(totals, parts(pooled) * 2 * W, 0.0);
    in_parallel(job.threads, parts(pooled), [&](Index part) {
      find_winners(x, grad, winners, part, totals + part * 2 * W);
    });
    R p[W] = {}, q[W] = {};
    for (int c = 0; c < W; ++c) {
      double s0 = 0, s1 = 0;
      for (Index part = 0; part < parts(pooled); ++part)
        s0 += totals[part * 2 * W + c], s1 += totals[part * 2 * W + W + c];
      write_norm_grads<R>(s0, s1, c, grid, norm, scale[c / L][c % L], {{}, {}, nullptr, p, q}, out,
                          false);
    }
    in_parallel(job.threads, parts(grid), [&](Index part) {
      gather(x, grad, winners, part, p, q);
    });
    return 0;
  }

 private:
  Index parts(const Grid& of) const { return std::min(job.threads.count, of.positions()); }

  // Calls visit(pooled position, maximum, its place, x there less the mean) for a part's windows.
  template <bool Places, class Visit>
  INLINE void each_maximum(const R* x, Index part, Visit visit) const {
    const Range mine = share(pooled.positions(), parts(pooled), part);
    norm.activation.specialise([&](auto relu) {
      Cursor at(pooled, mine.begin);
      for (Index i = mine.begin; i < mine.end; ++i, at.advance()) {
        Range cells[3];
        UNROLL for (int axis = 0; axis < 3; ++axis) {
          const Index first = at.at[axis] * window.stride[axis] - window.padding[axis];
          cells[axis] = {std::max<Index>(first, 0), std::min(first + window.size[axis], grid.size[axis])};
        }
        const Index corner = grid.position(at.image, cells[0].begin, cells[1].begin, cells[2].begin);
        Vec<R> best[N], centred[N];
        Vec<Place> place[N];
        UNROLL for (int v = 0; v < N; ++v) {
          best[v] = splat(R(-INFINITY)), place[v] = splat(Place(corner));
          centred[v] = load(x + corner * W + v * L) - mean[v];
        }
        for (Index z = 0; z < cells[0].size(); ++z)
          for (Index y = 0; y < cells[1].size(); ++y)
            for (Index m = corner + grid.position(0, z, y, 0), end = m + cells[2].size(); m < end; ++m) {
              Vec<R> d[N], value[N];
              UNROLL for (int v = 0; v < N; ++v)
                d[v] = load(x + m * W + v * L) - mean[v], value[v] = scale[v] * d[v] + shift[v];
              if constexpr (!relu()) norm.activation.apply<R, false, N>(value);
              UNROLL for (int v = 0; v < N; ++v) {
                // As in torch, the first of equals wins, and NaN beats everything.
                const auto wins = (value[v] > best[v]) | (value[v] != value[v]);
                best[v] = wins ? value[v] : best[v];
                if constexpr (Places)
                  place[v] = wins ? splat(Place(m)) : place[v], centred[v] = wins ? d[v] : centred[v];
              }
            }
        // ReLU may wait: it ties only cells that get no gradient.
        if constexpr (relu()) norm.activation.apply<R, true, N>(best);
        visit(i, best, place, centred);
      }
    });
  }

  // Takes `grad` back through the activation and the scale, in place, and adds up s0 and s1.
  void find_winners(const R* x, R* grad, Place* winners, Index part, double* totals) const {
    Vec<R> s0[N] = {}, s1[N] = {};
    auto flush = [&] {
      for (int c = 0; c < W; ++c) totals[c] += s0[c / L][c % L], totals[W + c] += s1[c / L][c % L];
      for (int v = 0; v < N; ++v) s0[v] = s1[v] = Vec<R>{};
    };
    each_maximum<true>(x, part, [&](Index at, const Vec<R>* best, auto place, auto centred) ALWAYS {
      Vec<R> g[N], y[N];
      UNROLL for (int v = 0; v < N; ++v) g[v] = load(grad + at * W + v * L);
      if (norm.activation.kind == Activation::kRelu) {
        UNROLL for (int v = 0; v < N; ++v) g[v] = best[v] <= 0 ? Vec<R>{} : g[v];
      } else {
        UNROLL for (int v = 0; v < N; ++v) y[v] = scale[v] * centred[v] + shift[v];
        norm.activation.apply_other<R, true>(y, g, N);
      }
      UNROLL for (int v = 0; v < N; ++v) {
        s0[v] += g[v], s1[v] += g[v] * centred[v];
        store(grad + at * W + v * L, scale[v] * g[v]);
        store(winners + at * W + v * L, place[v]);
      }
      if (at % 64 == 63) flush();
    });
    flush();
  }

  // The windows that hold a coordinate.
  Range holders(int axis, Index at) const {
    const Index last = at + window.padding[axis], stride = window.stride[axis];
    return {ceil_div(std::max<Index>(last - window.size[axis] + 1, 0), stride),
            std::min(last / stride + 1, pooled.size[axis])};
  }

  // Each position takes the gradients of the windows that it won, so no two threads write to one.
  void gather(R* x, const R* grad, const Place* winners, Index part, const R* p, const R* q) const {
    const Range mine = share(grid.positions(), parts(grid), part);
    const Index size = window.size[2], stride = window.stride[2], padding = window.padding[2];
    Cursor at(grid, mine.begin);
    Range windows[3];
    for (Index m = mine.begin; m < mine.end; ++m, at.advance()) {
      if (m == mine.begin || at.at[2] == 0) {
        for (int axis = 0; axis < 3; ++axis) windows[axis] = holders(axis, at.at[axis]);
      } else {
        Range& along = windows[2];
        along.begin += along.begin * stride - padding + size <= at.at[2];
        along.end += along.end < pooled.size[2] && along.end * stride - padding <= at.at[2];
      }
      Vec<R> sums[N] = {};
      for (Index z = windows[0].begin; z < windows[0].end; ++z)
        for (Index y = windows[1].begin; y < windows[1].end; ++y)
          for (Index w = windows[2].begin; w < windows[2].end; ++w) {
            const Index from = pooled.position(at.image, z, y, w) * W;
            UNROLL for (int v = 0; v < N; ++v)
              sums[v] += load(winners + from + v * L) == Place(m) ? load(grad + from + v * L) : Vec<R>{};
          }
      UNROLL for (int v = 0; v < N; ++v) {
        R* own = x + m * W + v * L;
        store(own, norm.batch ? sums[v] - load(p + v * L) - load(q + v * L) * (load(own) - mean[v]) : sums[v]);
      }
    }
  }

  const Job& job;
  const Grid grid, pooled;
  const Norm norm;
  const Window window;
  Vec<R> mean[N], scale[N], shift[N];
};
