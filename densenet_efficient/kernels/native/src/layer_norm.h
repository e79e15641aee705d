// Layer norm's second derivative. ../../layer_norm.py gives the formulas and the names.
#pragma once

#include "rows.h"

// ABI. Matrices are [rows][width] of S, vectors [width] of RealOf<S>.
struct LayerNormSecond {
  Index rows, width, parts;
  double eps;
  const void *x, *g, *u, *w, *v, *s;
  void *dx, *dg;  // either may be null
  void* dw;       // [parts][width], added to
};

template <class S, class R = RealOf<S>>
FLATTEN void layer_norm_second_row(const LayerNormSecond& task, Index row, R* dw) {
  const Index width = task.width, start = row * width;
  const S *x = static_cast<const S*>(task.x) + start, *g = static_cast<const S*>(task.g) + start;
  const S* u = static_cast<const S*>(task.u) + start;
  const R *w = static_cast<const R*>(task.w), *v = static_cast<const R*>(task.v);
  const R* s = static_cast<const R*>(task.s);
  S *dx = static_cast<S*>(task.dx), *dg = static_cast<S*>(task.dg);

  const Standard<R> standard = standardise(x, width, task.eps);
  enum { U, UZ, A, AZ, B, BZ, UA };
  const auto m = means<R, 7>(width, [&](auto lanes) {
    Vec<R> z = standard(lanes.get(x)), ui = lanes.get(u), gi = lanes.get(g);
    Vec<R> a = gi * lanes.get(w), b = gi * lanes.get(v);
    return Terms<R, 7>{ui, ui * z, a, a * z, b, b * z, ui * a};
  });
  const R r = standard.scale, k = m[UA] - m[U] * m[A] - m[UZ] * m[AZ];
  along<R>({0, width}, [&](auto lanes) {
    Vec<R> z = standard(lanes.get(x)), gi = lanes.get(g), wi = lanes.get(w), vi = lanes.get(v);
    Vec<R> ju = r * (lanes.get(u) - m[U] - z * m[UZ]);
    Vec<R> ja = r * (gi * wi - m[A] - z * m[AZ]), jb = r * (gi * vi - m[B] - z * m[BZ]);
    lanes.add(dw, gi * ju);
    if (dg) lanes.put(dg + start, wi * ju + vi * z + lanes.get(s));
    if (dx) lanes.put(dx + start, jb - r * (m[AZ] * ju + m[UZ] * ja + r * k * z));
  });
}

template <class S>
Index layer_norm_second(const Job& job, const LayerNormSecond& task) {
  in_parallel(job.threads, task.parts, [&](Index part) {
    const Range rows = share(task.rows, task.parts, part);
    for (Index row = rows.begin; row < rows.end; ++row)
      layer_norm_second_row<S>(task, row, static_cast<RealOf<S>*>(task.dw) + part * task.width);
  });
  return 0;
}

EXPORT de_layer_norm_second(const Job& job, const LayerNormSecond& task) {
  FOR_DTYPE(layer_norm_second<S>(job, task));
}
