// Winograd's F(2, 3) along the last axis: two outputs from four products rather than six.
//
// Its constants are 1 and 1/2, and each output still mixes only its own three inputs, so it is
// about as accurate as the direct sum. A row must have an even length, so that no pair spans two.
#pragma once

#include "simd.h"

namespace winograd {

constexpr int kPlanes = 4;

// Turns a filter's three taps, in the first three planes, into the four planes' weights.
template <class R>
INLINE void weigh(R* planes, Index plane_stride) {
  Vec<R> middle = load(planes + plane_stride), last = load(planes + 2 * plane_stride);
  Vec<R> ends = load(planes) + last;
  store(planes + plane_stride, (ends + middle) / 2);
  store(planes + 2 * plane_stride, (ends - middle) / 2);
  store(planes + 3 * plane_stride, last);
}

// Each pair's four inputs: the position before it, its own two, and the one after. `row` holds the
// vector before the pairs, their own two, and the vector after.
template <class R, size_t... I>
INLINE void gather(const Vec<R>* row, Vec<R>* inputs, std::index_sequence<I...> all) {
  inputs[1] = alternate<R, 0>(row[1], row[2], all);
  inputs[2] = alternate<R, 1>(row[1], row[2], all);
  inputs[0] = shuffle<R, (I + kLanes<R> - 1)...>(row[0], inputs[2]);
  inputs[3] = shuffle<R, (I + 1)...>(inputs[1], row[3]);
}

template <class R>
INLINE void spread(const Vec<R>* inputs, R* planes, Index plane_stride) {
  store(planes, inputs[0] - inputs[2]);
  store(planes + plane_stride, inputs[1] + inputs[2]);
  store(planes + 2 * plane_stride, inputs[2] - inputs[1]);
  store(planes + 3 * plane_stride, inputs[1] - inputs[3]);
}

// The two vectors of outputs that one vector from each plane's sums stands for.
template <class R>
INLINE void collect(const R* planes, Index plane_stride, Vec<R>* out) {
  constexpr LaneNumbers<R> all;
  Vec<R> m1 = load(planes + plane_stride), m2 = load(planes + 2 * plane_stride);
  Vec<R> first = load(planes) + m1 + m2, second = m1 - m2 - load(planes + 3 * plane_stride);
  out[0] = interleave<R, 0>(first, second, all), out[1] = interleave<R, 1>(first, second, all);
}

}  // namespace winograd
