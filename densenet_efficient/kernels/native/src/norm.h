// Batch norm's arithmetic on one row of a tile. docs/design.md derives it.
#pragma once

#include "activation.h"
#include "layout.h"

// ABI. One reader's normalisation. `weight` and `bias` may be null.
struct Norm {
  const void *mean, *var, *weight, *bias;
  double eps;
  Index batch;  // whether mean and var are this batch's own
  Activation activation;
};

// ABI. A gradient that stands for sums - p - q * (values - mean).
struct Pending {
  View sums, values;
  void *mean, *p, *q;
};

// y = scale * (x - mean) + shift
template <class R>
struct Affine {
  R mean, scale, shift;

  INLINE Vec<R> operator()(Vec<R> x) const { return scale * (x - mean) + shift; }
};

template <class R>
R inverse_std(const Norm& norm, Index c) {
  return 1 / std::sqrt(static_cast<const R*>(norm.var)[c] + R(norm.eps));
}

template <class R>
Affine<R> affine_of(const Norm& norm, Index c) {
  auto *weight = static_cast<const R*>(norm.weight), *bias = static_cast<const R*>(norm.bias);
  return {static_cast<const R*>(norm.mean)[c], (weight ? weight[c] : 1) * inverse_std<R>(norm, c),
          bias ? bias[c] : 0};
}

template <class R>
void fill_affine(const Norm& norm, Index channels, Affine<R>* out) {
  for (Index c = 0; c < channels; ++c) out[c] = affine_of<R>(norm, c);
}

// A channel's count, mean and sum of squared deviations, merged as Chan, Golub and LeVeque do.
struct Moments {
  double count = 0, mean = 0, squares = 0;
  static constexpr Index kTiles = 8;  // how many to measure at once

  void merge(const Moments& other) {
    double delta = other.mean - mean, weight = other.count / (count + other.count);
    squares += other.squares + delta * delta * count * weight;
    mean += delta * weight;
    count += other.count;
  }

  // Two passes over a few tiles that are still in cache.
  template <class S>
  void measure(const Grid& grid, const View& x, Range tiles, Index channel) {
    using R = RealOf<S>;
    constexpr int L = kLanes<R>;
    Index n = (tiles.size() - 1) * kTile + grid.filled(tiles.end - 1);
    Vec<R> total{}, offsets{}, deviations{};
    for (Index t = tiles.begin; t < tiles.end; ++t) {
      Vec<R> row{};
      UNROLL for (int i = 0; i < kTile; i += L) row += load(x.row<S>(t, channel) + i);
      total += row;
    }
    R pivot = sum_lanes<R>(total) / n;
    for (Index t = tiles.begin; t < tiles.end; ++t) {
      uint64_t lanes = grid.lanes(t);
      Vec<R> row{}, row_squares{};
      UNROLL for (int i = 0; i < kTile; i += L) {
        Vec<R> d = load(x.row<S>(t, channel) + i) - pivot;
        if (lanes != kAllLanes) d = keep_lanes<R>(d, lanes >> i);
        row += d, row_squares += d * d;
      }
      offsets += row, deviations += row_squares;
    }
    double offset = sum_lanes<R>(offsets) / n;
    merge({double(n), pivot + offset, sum_lanes<R>(deviations) - offset * offset * n});
  }
};

// `partial` is [parts][channels].
template <class R>
void write_statistics(const Moments* partial, Index parts, Index channels, void* mean, void* var) {
  for (Index c = 0; c < channels; ++c) {
    Moments all = partial[c];
    for (Index part = 1; part < parts; ++part) all.merge(partial[part * channels + c]);
    static_cast<R*>(mean)[c] = all.mean;
    static_cast<R*>(var)[c] = std::max(all.squares / all.count, 0.0);
  }
}

// s0 = sum of g and s1 = sum of g * (x - mean), lane by lane.
template <class R>
struct GradSums {
  Vec<R> s0, s1;
};

// Takes one row's gradient back through the activation and the scale, into `sums`. The activation
// that it recomputes on the way is left in `y`.
template <bool Relu, class S, class R = RealOf<S>>
INLINE void absorb(const S* x, Affine<R> affine, const Activation& activation, const R* grad,
                   bool add, R* sums, GradSums<R>& totals, Vec<R>* y) {
  constexpr int L = kLanes<R>, N = kTile / L;
  Vec<R> s0{}, s1{}, through[N];
  if constexpr (!Relu) {
    UNROLL for (int i = 0; i < N; ++i) y[i] = affine(load(x + i * L)), through[i] = load(grad + i * L);
    activation.apply_other<R, true>(y, through, N);
  }
  UNROLL for (int i = 0; i < N; ++i) {
    Vec<R> value = load(x + i * L), g;
    if constexpr (Relu) {
      y[i] = affine(value);
      activation.apply<R, true, 1>(y + i);
      g = y[i] <= 0 ? Vec<R>{} : load(grad + i * L);
    } else {
      g = through[i];
    }
    s0 += g, s1 += g * (value - affine.mean);
    store(sums + i * L, add ? load(sums + i * L) + affine.scale * g : affine.scale * g);
  }
  totals.s0 += s0, totals.s1 += s1;
}

// ABI. Where a norm's parameter gradients go.
struct NormGrads {
  void *weight, *bias;
};

// Turns a channel's sums into its parameter gradients, which it may add, and its share of p and q.
template <class R>
void write_norm_grads(double s0, double s1, Index c, const Grid& grid, const Norm& norm, R scale,
                      const Pending& into, const NormGrads& out, bool add) {
  const double r = inverse_std<R>(norm, c);
  R &weight = static_cast<R*>(out.weight)[c], &bias = static_cast<R*>(out.bias)[c];
  weight = r * s1 + (add ? weight : 0), bias = s0 + (add ? bias : 0);
  if (!norm.batch) return;
  static_cast<R*>(into.p)[c] += scale * s0 / grid.positions();
  static_cast<R*>(into.q)[c] += scale * r * r * s1 / grid.positions();
}

// The same from `partial`, which is [parts][channels].
template <class R>
void write_norm_grads(const GradSums<R>* partial, Index parts, Index c, const Grid& grid,
                      const Norm& norm, R scale, const Pending& into, const NormGrads& out,
                      bool add = false) {
  double s0 = 0, s1 = 0;
  for (Index part = 0; part < parts; ++part) {
    s0 += sum_lanes<R>(partial[part * into.sums.channels + c].s0);
    s1 += sum_lanes<R>(partial[part * into.sums.channels + c].s1);
  }
  write_norm_grads<R>(s0, s1, c, grid, norm, scale, into, out, add);
}

// Takes a channel's sums and values to the gradient that they stand for.
template <class R>
struct Finisher {
  R mean, p, q;

  Finisher(const Pending& grad, Index c)
      : mean(static_cast<R*>(grad.mean)[c]), p(static_cast<R*>(grad.p)[c]),
        q(static_cast<R*>(grad.q)[c]) {}
  INLINE Vec<R> operator()(Vec<R> sums, Vec<R> values) const { return sums - p - q * (values - mean); }
};

// Writes one row of the gradient that `grad` stands for.
template <class S, class R = RealOf<S>>
INLINE void finish_row(const Pending& grad, Index tile, Index c, uint64_t lanes, R* out) {
  const Finisher<R> finished(grad, c);
  const R* sums = grad.sums.row<R>(tile, c);
  const S* values = grad.values.row<S>(tile, c);
  UNROLL for (int i = 0; i < kTile; i += kLanes<R>) {
    Vec<R> g = finished(load(sums + i), load(values + i));
    store(out + i, lanes == kAllLanes ? g : keep_lanes<R>(g, lanes >> i));
  }
}
