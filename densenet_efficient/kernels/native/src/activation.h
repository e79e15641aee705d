// The activations. ReLU is inlined wherever it is used, and the others share one function.
#pragma once

#include "simd.h"

// exp(x) - Less, as 2^n * (exp(r) - 1) + (2^n - Less) with x = n * log(2) + r. It saturates where
// its users have long since done so, and a NaN passes through.
template <class R, int Less>
INLINE Vec<R> exp_minus(Vec<R> x) {
  using Bits = Vec<std::make_unsigned_t<IntOf<R>>>;
  constexpr bool wide = sizeof(R) == 8;
  constexpr int kFraction = wide ? 52 : 23, kDegree = wide ? 13 : 7;
  constexpr R kLimit = wide ? 700 : 80, kRounder = 3 * R(int64_t(1) << (kFraction - 1));
  x = x > kLimit ? splat(kLimit) : x;
  x = x < -kLimit ? splat(-kLimit) : x;
  const Vec<R> shifted = x * R(1.4426950408889634) + kRounder, n = shifted - kRounder;
  // log(2) in two parts, the first short enough for its product with n to be exact.
  const Vec<R> r = x - n * R(0.693359375) + n * R(2.1219444005469058277e-4);
  Vec<R> series{};
  double factorial = wide ? 6227020800 : 5040;
  UNROLL for (int i = kDegree; i > 0; factorial /= i--) series = series * r + R(1 / factorial);
  const Bits one = bits_as<Bits>(splat(R(1)));
  const Vec<R> power = bits_as<Vec<R>>((bits_as<Bits>(shifted) << kFraction) + one);
  return power * (series * r) + (power - Less);
}

template <class R>
INLINE Vec<R> sigmoid_of(Vec<R> x) {
  return 1 / (1 + exp_minus<R, 0>(-x));
}

template <class R>
INLINE Vec<R> tanh_of(Vec<R> x) {
  const Vec<R> e = exp_minus<R, 1>(2 * x);
  return e / (e + 2);
}

// The standard normal's distribution function and density.
template <class R>
INLINE void normal_of(Vec<R> x, Vec<R>& below, Vec<R>& density) {
  const Vec<R> bell = exp_minus<R, 0>(x * x * R(-0.5));
  density = bell * R(0.3989422804014327);
  if constexpr (sizeof(R) == 8) {
    for (int i = 0; i < kLanes<R>; ++i) below[i] = std::erfc(x[i] * -0.7071067811865476) / 2;
  } else {
    // Abramowitz and Stegun's 26.2.17, which is good to 7.5e-8.
    const Vec<R> t = 1 / (1 + R(0.2316419) * (x < 0 ? -x : x));
    Vec<R> tail = t * R(1.330274429);
    for (R c : {-1.821255978, 1.781477937, -0.356563782, 0.319381530}) tail = (tail + c) * t;
    below = x < 0 ? density * tail : 1 - density * tail;
  }
}

// ABI. The kinds are numbered as in ../../activations.py. Only a frozen stage may have none.
struct Activation {
  enum Kind : Index { kNone = -1, kRelu, kLeaky, kClamp, kElu, kSilu, kGelu };
  Index kind;
  double a, b;

  // Calls body(relu), with whether this is ReLU as a constant.
  template <class Body>
  INLINE void specialise(Body body) const {
    kind == kRelu ? body(std::true_type()) : body(std::false_type());
  }

  // Activates N vectors in place. As in torch, a NaN passes through.
  template <class R, bool Relu, int N>
  INLINE void apply(Vec<R>* y) const {
    if constexpr (Relu) {
      UNROLL for (int i = 0; i < N; ++i) y[i] = y[i] < 0 ? Vec<R>{} : y[i];
    } else {
      apply_other<R, false>(y, nullptr, N);
    }
  }

  // The same for any kind but ReLU. With Backward it also takes `grad` back, in place.
  template <class R, bool Backward>
  __attribute__((noinline)) void apply_other(Vec<R>* y, Vec<R>* grad, int count) const {
    using V = Vec<R>;
    const R a = this->a, b = this->b;
    // `of` turns x into its activation, and g into g times the slope there.
    auto each = [&](auto of) {
      for (int i = 0; i < count; ++i) {
        V x = y[i], g = Backward ? grad[i] : V{};
        of(x, g);
        y[i] = x;
        if (Backward) grad[i] = g;
      }
    };
    // x * sigmoid(z), where z changes with x at the rate dz.
    auto gate = [](V& x, V& g, V z, V dz) {
      const V e = exp_minus<R, 0>(-z), s = 1 / (1 + e);
      g *= s * (1 + x * dz * (e * s)), x *= s;
    };
    if (kind == kLeaky) {
      each([=](V& x, V& g) { g = x > 0 ? g : g * a, x = x > 0 ? x : x * a; });
    } else if (kind == kClamp) {
      each([=](V& x, V& g) {
        g = ((x <= a) | (x >= b)) ? V{} : g;
        x = x < a ? splat(a) : x > b ? splat(b) : x;
      });
    } else if (kind == kElu) {
      each([=](V& x, V& g) {
        const V e = a * exp_minus<R, 1>(x);
        g = x > 0 ? g : g * (e + a), x = x > 0 ? x : e;
      });
    } else if (kind == kSilu) {
      each([=](V& x, V& g) { gate(x, g, x, splat(R(1))); });
    } else if (a != 0) {  // GELU's tanh form
      constexpr R k = 1.5957691216057308, cubic = 0.044715;
      each([=](V& x, V& g) {
        gate(x, g, k * x * (1 + cubic * x * x), k * (1 + 3 * cubic * x * x));
      });
    } else {
      each([](V& x, V& g) {
        V below, density;
        normal_of<R>(x, below, density);
        g *= below + x * density, x *= below;
      });
    }
  }
};
