// Rows scaled to Euclidean length 1. ../../../nn/normalize.py gives the gradient's formula.
#pragma once

#include "rows.h"

// ABI. Matrices are [rows][width] of S, vectors [rows] of RealOf<S>.
struct UnitRows {
  Index rows, width;
  double eps;
  void *x, *y, *norms;       // in backward, x receives the input's gradient
  const void *dy, *d_norms;  // null in forward
};

template <class S, class R = RealOf<S>>
FLATTEN void unit_row(const UnitRows& task, Index row) {
  const Index width = task.width;
  const R eps = task.eps;
  S *x = static_cast<S*>(task.x) + row * width, *y = static_cast<S*>(task.y) + row * width;
  R& norm = static_cast<R*>(task.norms)[row];
  auto dot = [&](const S* a, const S* b) {
    auto products = [&](auto lanes) { return Terms<R, 1>{lanes.get(a) * lanes.get(b)}; };
    return row_sums<R, 1>(width, products)[0];
  };
  if (!task.dy) norm = std::sqrt(dot(x, x));
  const R divisor = norm <= eps ? eps : norm;
  if (!task.dy) return along<R>({0, width}, [&](auto at) { at.put(y, at.get(x) / divisor); });

  const S* dy = static_cast<const S*>(task.dy) + row * width;
  const R pull = norm <= eps ? 0 : static_cast<const R*>(task.d_norms)[row] * norm - dot(dy, y);
  along<R>({0, width}, [&](auto at) { at.put(x, (at.get(dy) + pull * at.get(y)) / divisor); });
}

template <class S>
Index unit_rows(const Job& job, const UnitRows& task) {
  Team::run(job.threads, [&](Team& team) {
    team.each_small(task.rows, [&](Index row) { unit_row<S>(task, row); });
  });
  return 0;
}

EXPORT de_unit_rows(const Job& job, const UnitRows& task) { FOR_DTYPE(unit_rows<S>(job, task)); }
