// Winograd's F(2x2, 3x3), with vectors along channels: a square of four outputs from 16 products
// rather than 36. As in winograd.h each output mixes only its own inputs, so accuracy is about that
// of the direct sum.
#pragma once

#include "layout.h"

// Bit 4 i + j says whether (top + i, left + j) is in the image.
INLINE unsigned cells_inside(Index top, Index left, Index height, Index width) {
  unsigned columns = 0, cells = 0;
  UNROLL for (int j = 0; j < 4; ++j) columns |= (uint64_t(left + j) < uint64_t(width)) << j;
  UNROLL for (int i = 0; i < 4; ++i)
    cells |= uint64_t(top + i) < uint64_t(height) ? columns << 4 * i : 0;
  return cells;
}

// The 4x4 inputs of a square. Cells that are not `inside` read as zero.
template <class R>
struct Patch {
  const R* data;
  Index corner, across, down;
  unsigned inside;

  INLINE bool has(int i, int j) const { return inside >> (4 * i + j) & 1; }
  INLINE Vec<R> at(int i, int j, Index c) const {
    return load(data + (corner + i * down + j * across + c));
  }
};

// Turns read(row, channel, four vectors) into a row of each of the 16 planes.
template <class R, class Read>
INLINE void spread_rows(Range channels, R* to, Index plane_stride, Read read) {
  for (Index c = channels.begin; c < channels.end; c += kLanes<R>, to += kLanes<R>) {
    Vec<R> d[4][4];
    UNROLL for (int i = 0; i < 4; ++i) {
      Vec<R> y[4];
      read(i, c, y);
      d[i][0] = y[0] - y[2], d[i][1] = y[1] + y[2], d[i][2] = y[2] - y[1], d[i][3] = y[1] - y[3];
    }
    UNROLL for (int j = 0; j < 4; ++j) {
      store(to + j * plane_stride, d[0][j] - d[2][j]);
      store(to + (4 + j) * plane_stride, d[1][j] + d[2][j]);
      store(to + (8 + j) * plane_stride, d[2][j] - d[1][j]);
      store(to + (12 + j) * plane_stride, d[1][j] - d[3][j]);
    }
  }
}

template <class R>
INLINE void spread_square(const Patch<R> patch, Range channels, R* to, Index plane_stride) {
  if (patch.inside == 0xffff)
    return spread_rows(channels, to, plane_stride, [&](int i, Index c, Vec<R>* y) ALWAYS {
      UNROLL for (int j = 0; j < 4; ++j) y[j] = patch.at(i, j, c);
    });
  spread_rows(channels, to, plane_stride, [&](int i, Index c, Vec<R>* y) ALWAYS {
    UNROLL for (int j = 0; j < 4; ++j) y[j] = patch.has(i, j) ? patch.at(i, j, c) : Vec<R>{};
  });
}

// The square's four outputs, from one vector of each plane's sums.
template <class R>
INLINE void collect_square(const R* sums, Index plane_stride, Vec<R>* y) {
  Vec<R> half[4][2];
  UNROLL for (int i = 0; i < 4; ++i) {
    Vec<R> m[4];
    UNROLL for (int j = 0; j < 4; ++j) m[j] = load(sums + (4 * i + j) * plane_stride);
    half[i][0] = m[0] + m[1] + m[2], half[i][1] = m[1] - m[2] - m[3];
  }
  UNROLL for (int j = 0; j < 2; ++j) {
    y[j] = half[0][j] + half[1][j] + half[2][j];
    y[2 + j] = half[1][j] - half[2][j] - half[3][j];
  }
}
