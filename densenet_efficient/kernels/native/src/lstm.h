// The recurrence of a layer-normalised LSTM, in float or double. ../../lstm.py describes the data.
#pragma once

#include "activation.h"
#include "matmul.h"

// ABI. Some consecutive steps, whose rows lie one step after another.
template <class R>
struct Steps {
  const Index* sizes;  // the rows of each step
  Index count, rows, width, descending;
  double eps;
  R *weight, *affine;                                           // [4 width][width], [14 width]
  R *from_input, *from_hidden, *hidden_before, *cell_before;  // the trace
  R *hidden, *cell, *out;  // the running state and the output; in backward, their gradients

  // Calls visit(first row, rows) for each step in turn.
  template <class Visit>
  INLINE void each(Visit visit) const {
    for (Index i = 0, done = 0; i < count; ++i) {
      const Index size = sizes[descending ? count - 1 - i : i];
      visit(descending ? rows - done - size : done, size);
      done += size;
    }
  }
};

// The parts of the affine vector, or of its gradient.
template <class R>
struct Gains {
  R *input, *hidden, *bias, *cell, *cell_bias;
  Gains(R* all, Index n)
      : input(all), hidden(all + 4 * n), bias(all + 8 * n), cell(all + 12 * n),
        cell_bias(all + 13 * n) {}
};

// One row's gates and new cell state, in 6 * width values of scratch. Backward makes them again.
template <class R>
struct Cell {
  const Index n;
  const Gains<R> gains;
  const R *from_input, *from_hidden, *before;
  R *i, *f, *g, *o, *state, *spare;
  Standard<R> input_norm, hidden_norm, state_norm;

  FLATTEN Cell(const Steps<R>& steps, const R* input, const R* hidden, const R* cell, R* scratch)
      : n(steps.width), gains(steps.affine, n), from_input(input), from_hidden(hidden),
        before(cell), i(scratch), f(i + n), g(f + n), o(g + n), state(o + n), spare(state + n),
        input_norm(standardise(input, 4 * n, steps.eps)),
        hidden_norm(standardise(hidden, 4 * n, steps.eps)) {
    auto sum = [&](auto lanes) {
      return input_norm(lanes.get(input)) * lanes.get(gains.input) + lanes.get(gains.bias) +
             hidden_norm(lanes.get(hidden)) * lanes.get(gains.hidden);
    };
    for (Range gates : {Range{0, 2 * n}, Range{3 * n, 4 * n}})
      along<R>(gates, [&](auto lanes) { lanes.put(scratch, sigmoid_of<R>(sum(lanes))); });
    along<R>({2 * n, 3 * n}, [&](auto lanes) { lanes.put(scratch, tanh_of<R>(sum(lanes))); });
    along<R>({0, n}, [&](auto lanes) {
      lanes.put(state, lanes.get(f) * lanes.get(cell) + lanes.get(i) * lanes.get(g));
    });
    state_norm = standardise(state, n, steps.eps);
  }

  template <class L>
  INLINE Vec<R> squashed(L lanes) const {
    return tanh_of<R>(state_norm(lanes.get(state)) * lanes.get(gains.cell) +
                      lanes.get(gains.cell_bias));
  }

  FLATTEN void forward(R* hidden, R* cell, R* out) const {
    along<R>({0, n}, [&](auto lanes) {
      Vec<R> h = lanes.get(o) * squashed(lanes);
      lanes.put(hidden, h), lanes.put(out, h), lanes.put(cell, lanes.get(state));
    });
  }

  // Overwrites each gate with the gradient of its argument, and d_cell with the earlier state's.
  FLATTEN void to_gates(const R* d_hidden, R* d_cell, const R* d_out, Gains<R> sums) const {
    const auto m = means<R, 2>(n, [&](auto lanes) {
      Vec<R> dh = lanes.get(d_hidden) + lanes.get(d_out), t = squashed(lanes), gate = lanes.get(o);
      Vec<R> z = state_norm(lanes.get(state)), d = dh * gate * (1 - t * t);
      Vec<R> a = d * lanes.get(gains.cell);
      lanes.put(o, dh * t * gate * (1 - gate)), lanes.put(spare, a);
      lanes.add(sums.cell, d * z), lanes.add(sums.cell_bias, d);
      return Terms<R, 2>{a, a * z};
    });
    along<R>({0, n}, [&](auto lanes) {
      Vec<R> z = state_norm(lanes.get(state));
      Vec<R> dc = lanes.get(d_cell) + state_norm.scale * (lanes.get(spare) - m[0] - z * m[1]);
      Vec<R> admit = lanes.get(i), retain = lanes.get(f), value = lanes.get(g);
      lanes.put(i, dc * value * admit * (1 - admit));
      lanes.put(f, dc * lanes.get(before) * retain * (1 - retain));
      lanes.put(g, dc * admit * (1 - value * value));
      lanes.put(d_cell, dc * retain);
    });
  }

  // Takes the gates' gradients on through both norms.
  FLATTEN void to_projections(R* d_input, R* d_hidden, Gains<R> sums) const {
    const R* d_gates = i;
    const auto m = means<R, 4>(4 * n, [&](auto lanes) {
      Vec<R> d = lanes.get(d_gates), a = d * lanes.get(gains.input), b = d * lanes.get(gains.hidden);
      Vec<R> y = input_norm(lanes.get(from_input)), z = hidden_norm(lanes.get(from_hidden));
      lanes.add(sums.input, d * y), lanes.add(sums.hidden, d * z), lanes.add(sums.bias, d);
      return Terms<R, 4>{a, a * y, b, b * z};
    });
    along<R>({0, 4 * n}, [&](auto lanes) {
      Vec<R> d = lanes.get(d_gates), a = d * lanes.get(gains.input), b = d * lanes.get(gains.hidden);
      Vec<R> y = input_norm(lanes.get(from_input)), z = hidden_norm(lanes.get(from_hidden));
      lanes.put(d_input, input_norm.scale * (a - m[0] - y * m[1]));
      lanes.put(d_hidden, hidden_norm.scale * (b - m[2] - z * m[3]));
    });
  }
};

// Without `keep` there is no trace to fill, and from_hidden holds one step's rows.
template <class R>
Index lstm_forward(const Job& job, const Steps<R>& s, bool keep) {
  const Index n = s.width;
  Arena arena(job);
  const Panels<R> weight(arena, {s.weight, n, 4 * n, 1, n});
  const auto scratch = arena.take_private<R>(6 * n);
  if (arena.lacking()) return arena.lacking();

  Team::run(job.threads, [&](Team& team) {
    weight.fill(team);
    s.each([&](Index first, Index size) {
      R* projected = s.from_hidden + (keep ? first : 0) * 4 * n;
      weight.apply(team, s.hidden, n, size, projected, 4 * n, false);
      team.each_small(size, [&](Index b) {
        const Index at = (first + b) * n;
        R *hidden = s.hidden + b * n, *cell = s.cell + b * n;
        if (keep) std::copy_n(hidden, n, s.hidden_before + at);
        if (keep) std::copy_n(cell, n, s.cell_before + at);
        Cell<R>(s, s.from_input + 4 * at, projected + 4 * b * n, cell, scratch.mine())
            .forward(hidden, cell, s.out + at);
      });
    });
  });
  return 0;
}

// d_input and d_hidden get the projections' gradients; d_affine, [threads][14 width], is added to.
template <class R>
Index lstm_backward(const Job& job, const Steps<R>& s, void* d_input, void* d_hidden,
                    void* d_affine) {
  const Index n = s.width;
  Arena arena(job);
  const Panels<R> weight(arena, {s.weight, 4 * n, n, n, 1});
  const auto scratch = arena.take_private<R>(6 * n);
  if (arena.lacking()) return arena.lacking();

  Team::run(job.threads, [&](Team& team) {
    weight.fill(team);
    s.each([&](Index first, Index size) {
      team.each_small(team.size(), [&](Index part) {
        const Gains<R> sums(static_cast<R*>(d_affine) + part * 14 * n, n);
        const Range rows = share(size, team.size(), part);
        for (Index b = rows.begin; b < rows.end; ++b) {
          const Index at = (first + b) * n;
          const Cell<R> cell(s, s.from_input + 4 * at, s.from_hidden + 4 * at, s.cell_before + at,
                             scratch.mine());
          cell.to_gates(s.hidden + b * n, s.cell + b * n, s.out + at, sums);
          cell.to_projections(static_cast<R*>(d_input) + 4 * at,
                              static_cast<R*>(d_hidden) + 4 * at, sums);
        }
      });
      weight.apply(team, static_cast<R*>(d_hidden) + first * 4 * n, 4 * n, size, s.hidden, n, false);
    });
  });
  return 0;
}

EXPORT de_lstm(const Job& job, const Steps<void>& steps, Index keep) {
  return job.dtype == 0 ? lstm_forward(job, bits_as<Steps<float>>(steps), keep)
                        : lstm_forward(job, bits_as<Steps<double>>(steps), keep);
}

EXPORT de_lstm_backward(const Job& job, const Steps<void>& steps, void* d_input, void* d_hidden,
                        void* d_affine) {
  return job.dtype == 0
             ? lstm_backward(job, bits_as<Steps<float>>(steps), d_input, d_hidden, d_affine)
             : lstm_backward(job, bits_as<Steps<double>>(steps), d_input, d_hidden, d_affine);
}
