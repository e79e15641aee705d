// All gradients of conv(relu(norm(x))), from the positions where the activation is not zero.
//
// A mask covers one channel of a tile. For each of its nonzeros, one load of the gradients around
// that position serves both products:
//   d weights[channel] += activation * gradients        d activation = weights[channel] . gradients
#pragma once

#include "shape.h"

namespace sparse {

// A panel of weights and its sums both stay in registers.
constexpr int kWidestBackward = kRegisters == 32 ? 8 : 6;
constexpr Index kTogether = 4;  // channels that go through the panels together

// One panel's share of the products, for some channels.
struct Columns {
  const uint64_t* masks;
  const float* values;  // [channels][64]
  const float* grads;
  const int32_t* places;  // of each position's gradients
  const float* weights;
  float* weight_sums;
  Index stride;     // of those two, between channels
  V* dots;          // one for each nonzero, between panels
  float* incoming;  // [channels][64]: the activations' gradients, after the last panel
  Ahead ahead[4];   // what the first panel fetches for each channel
};

INLINE float total(V v) {
#ifdef __AVX512F__
  const __m256 eight = _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1);
#else
  const __m256 eight = v;
#endif
  __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
  four += _mm_movehl_ps(four, four);
  return (four + _mm_movehdup_ps(four))[0];
}

template <int N, bool First, bool Last, bool Weights>
void both_gradients(const Columns& columns, Index count) {
  Columns c = columns;
  Bits next(c.masks[0]);
  for (Index i = 0; i < count; ++i, c.values += kTile, c.incoming += kTile, c.weights += c.stride) {
    const Bits bits = next;
    next = Bits(*++c.masks);
    V sums[N] = {}, weights[N];
    UNROLL for (int v = 0; v < N; ++v) weights[v] = load(c.weights + v * L);
    auto add = [&](uint64_t p) ALWAYS {
      const float* row = pinned(c.grads + c.places[p]);
      const V value = splat(c.values[p]);
      V dot[2] = {First ? V{} : *c.dots};
      UNROLL for (int v = 0; v < N; ++v) {
        V g = load(row + v * L);
        if (Weights) __asm__("" : "+v"(g));  // or it is loaded twice
        if (Weights) sums[v] += value * g;
        dot[v % 2] += weights[v] * g;
      }
      Last ? void(c.incoming[p] = total(dot[0] + dot[1])) : void(*c.dots = dot[0] + dot[1]);
      ++c.dots;
    };
    add(bits.first);
    if (First) UNROLL for (const Ahead& ahead : columns.ahead) prefetch(ahead.address + i * ahead.step, ahead.step);
    for (uint64_t mask = bits.rest; mask; mask &= mask - 1) add(__builtin_ctzll(mask));
    if (!Weights) continue;
    UNROLL for (int v = 0; v < N; ++v) store(c.weight_sums + v * L, load(c.weight_sums + v * L) + sums[v]);
    c.weight_sums += c.stride;
  }
}

template <size_t... I>
constexpr auto gradient_kernels(std::index_sequence<I...>) {
  return std::array{both_gradients<I / 8 + 1, I % 2, I / 2 % 2, I / 4 % 2>...};
}

template <class S>
class Backward {
  static constexpr Index kCachedSums = 1 << 16;  // weight gradients that one part keeps in cache

 public:
  static bool suits(const Job& job, const View& x, const Norm& norm, const Filter& filter, Index outputs) {
    return norm.activation.kind == Activation::kRelu && Shape::fits(filter.size, filter.dilation, outputs) &&
           Shape{x.channels, outputs, filter.size[2]}.pays(job, filter.size[2] > 1 ? 1.6 : 0.9, INFINITY,
                                                           [&] { return density<S>(job.grid, x, norm); });
  }

  Backward(const Job& job, const Filter& filter, const Pending& grad, const Pending& into, bool add)
      : job(job), grid(job.grid), filter(filter), grad(grad), into(into), add(add),
        shape{into.sums.channels, grad.sums.channels, filter.size[2]}, reach(shape.taps / 2),
        stride(reach ? shape.width : shape.width | 16) {}

  // `filter_grad` has the filter's strides, and may be null.
  Index run(const Norm& norm, float* filter_grad, const NormGrads& norm_grads) {
    const Index inputs = shape.inputs, rows = shape.rows;
    Arena arena(job);
    staged = arena.take_private<float>(staged_size());
    // The dense 1x1 kernel stages twice as much. With its allowance, this one needs no more memory.
    const Split split(job, inputs, 10, std::max<Index>(128, kCachedSums / rows),
                      sizeof(GradSums<float>) + rows * sizeof(float),
                      kScratchBytes - 2 * arena.used() / job.threads.count);
    weights = arena.take<float>(shape.size());
    affine = arena.take<Affine<float>>(inputs);
    totals = arena.take<GradSums<float>>(split.tile_parts * inputs);
    weight_sums = filter_grad ? arena.take<float>(split.tile_parts * shape.size()) : nullptr;
    if (arena.lacking()) return arena.lacking();

    fill_affine(norm, inputs, affine);
    list_panels();
    Filter result = filter;
    result.data = filter_grad;
    Team::run(job.threads, [&](Team& team) {
      team.each_small(ceil_div(inputs, L), [&](Index i) {
        shape.move_weights<true>(filter, i * L, [&](Index c, Index j, V v) { store(weights + c * rows + j, v); });
      });
      team.each(split.parts(), [&](Index part) {
        const Range tiles = split.tiles(part), channels = split.channels(part);
        const Index base = split.tile_part(part) * inputs;
        std::fill_n(totals + base + channels.begin, channels.size(), GradSums<float>{});
        if (weight_sums) std::fill_n(weight_sums + (base + channels.begin) * rows, channels.size() * rows, 0.f);
        for (Index tile = tiles.begin; tile < tiles.end; ++tile) run_tile(tile, channels, base);
      });
      team.each_small(ceil_div(inputs, L), [&](Index i) {
        for (Index c = i * L; c < std::min((i + 1) * L, inputs); ++c)
          write_norm_grads(totals, split.tile_parts, c, grid, norm, affine[c].scale, into, norm_grads);
        if (!filter_grad) return;
        shape.move_weights<false>(result, i * L, [&](Index c, Index j, V& sum) {
          for (Index part = 0; part < split.tile_parts; ++part) sum += load(weight_sums + (part * inputs + c) * rows + j);
        });
      });
    });
    return 0;
  }

 private:
  struct Panel {
    void (*kernel)(const Columns&, Index);
    Index row, column;
  };

  void list_panels() {
    static constexpr auto kernels = gradient_kernels(std::make_index_sequence<8 * kWidestBackward>());
    const Index each = shape.panels(kWidestBackward);
    panel_count = shape.taps * each;
    for (Index i = 0; i < panel_count; ++i) {
      const Range panel = shape.panel(i % each, kWidestBackward);
      const Index kind = (i == 0) + 2 * (i + 1 == panel_count) + 4 * bool(weight_sums);
      panels[i] = {kernels[(panel.size() / L - 1) * 8 + kind], i / each, panel.begin};
    }
  }

  // Three steps overlap, so that none waits for the last one's stores: some channels are activated,
  // those before them are multiplied, and those before these are absorbed.
  // `base` is where this part's own row of partial sums starts, in channels.
  void run_tile(Index tile, Range channels, Index base) const {
    int32_t places[3][kTile];
    const uint64_t lanes = grid.lanes(tile), never_skipped = stage(tile, places) ? 0 : lanes;
    alignas(64) float values[2][kTogether][kTile], incoming[2][kTogether][kTile] = {};
    uint64_t masks[2][kTogether + 1] = {};
    V dots[kTogether * kTile];
    auto count_from = [&](Index c) { return c < channels.begin ? 0 : std::min(kTogether, channels.end - c); };
    for (Index first = channels.begin - kTogether, turn = 0; first < channels.end + kTogether;
         first += kTogether, turn ^= 1) {
      for (Index i = 0, c = first + kTogether, count = count_from(c); i < count; ++i, ++c) {
        const S* const from = into.values.row<S>(tile, c);
        const Affine<float> own = affine[c];
        uint64_t mask = 0;
        UNROLL for (int p = 0; p < kTile; p += L) {
          const V y = relu(own(load(from + p)));
          store(values[!turn][i] + p, y), mask |= passing(y) << p;
        }
        masks[!turn][i] = (mask & lanes) | never_skipped;
      }
      if (const Index count = count_from(first); count > 0) {
        Columns columns{masks[turn], values[turn][0], {}, {}, {}, {}, shape.rows, dots, incoming[turn][0], {}};
        plan_fetching(tile, channels, first, columns.ahead);
        for (const Panel* panel = panels; panel != panels + panel_count; ++panel) {
          const Index at = first * shape.rows + panel->row * shape.row + panel->column;
          columns.grads = staged.mine() + panel->column, columns.places = places[panel->row];
          columns.weights = weights + at;
          columns.weight_sums = weight_sums ? weight_sums + base * shape.rows + at : nullptr;
          panel->kernel(columns, count);
        }
      }
      // What was skipped is stale in `incoming`, and ReLU's gradient clears it.
      for (Index i = 0, c = first - kTogether, count = count_from(c); i < count; ++i, ++c) {
        V unused[kTile / L];
        absorb<true>(into.values.row<S>(tile, c), affine[c], Activation{}, incoming[!turn][i], add,
                     into.sums.row<float>(tile, c), totals[base + c], unused);
      }
    }
  }

  // The values and sums of channels soon to come, and a share of the gradients that the next tile adds.
  INLINE void plan_fetching(Index tile, Range channels, Index first, Ahead* out) const {
    auto at = [](const auto* row, Index offset, Index step) {
      constexpr Index size = sizeof *row;
      return Ahead{reinterpret_cast<uintptr_t>(row) + offset * size, step * size};
    };
    const Index next = std::min(tile + 1, tiles - 1), soon = first + 3 * kTogether;
    const Index t = soon < channels.end ? tile : next, c = soon < channels.end ? soon : soon - channels.size();
    out[0] = at(into.values.row<S>(t, 0), c * kTile, kTile), out[1] = at(into.sums.row<float>(t, 0), c * kTile, kTile);
    const Index step = 16 * (uint32_t(4 * shape.outputs - 1) / uint32_t(channels.size()) + 1);
    const Index done = (first - channels.begin) * step;
    if (done >= shape.outputs * kTile) return;
    const Index below = std::min(next + reach * ceil_div(grid.size[2], kTile), tiles - 1);
    out[2] = at(grad.sums.row<float>(below, 0), done, step), out[3] = at(grad.values.row<S>(below, 0), done, step);
  }

  // The gradients around a tile, in whole vectors of positions, with their spare positions.
  Index staged_size() const {
    const Index band = kTile + 4 * L, positions = band + 2 * std::min(band, grid.size[2]);
    return (reach ? positions + positions / grid.size[2] + 12 : kTile) * stride;
  }

  // Finishes the gradients around a tile into a channels-last map. Writes where each row of taps finds
  // those of each position, and returns whether they are finite.
  __attribute__((noinline)) bool stage(Index tile, int32_t (*places)[kTile]) const {
    const Index width = grid.size[2], total = grid.positions();
    const Range own{tile * kTile, tile * kTile + grid.filled(tile)};
    float* const to = staged.mine();
    auto place = [&](Index m) { return (reach ? m + floor_div(m, width) : m) * stride; };
    // A row of zeros comes first, for taps outside the image. As in scatter.h, gaps take no room.
    Index done = floor_div(own.begin - reach * (width + 1), L) * L;
    Index origin = place(done) - reach * (shape.row + stride);
    if (reach) std::fill_n(to, staged_size(), 0.f);
    Finite finite;
    for (Index r = shape.taps - 1; r >= 0; --r) {
      const Index first = own.begin + (reach - r) * width, start = floor_div(first - reach, L) * L;
      if (start > done) origin += place(start) - place(done), done = start;
      for (; done < first + own.size() + reach; done += L)
        if (done >= 0 && done < total) turn({done, std::min(done + L, total)}, to + (place(done) - origin), finite);
      shape.find_places(grid, own, reach - r, stride, places[r]);
      const Index left = place(first) - origin - reach * stride;
      for (Index i = 0; i < own.size(); ++i) places[r][i] = places[r][i] < 0 ? 0 : places[r][i] + left;
    }
    return finite.all();
  }

  // The same for one vector of positions.
  INLINE void turn(Range positions, float* to, Finite& finite) const {
    const Index t = positions.begin / kTile, lane = positions.begin % kTile;
    int32_t places[L];
    shape.find_places(grid, positions, 0, stride, places);
    for (Index o = 0; o < shape.outputs; o += L) {
      const float* sums = grad.sums.row<float>(t, o) + lane;
      const S* values = grad.values.row<S>(t, o) + lane;
      V square[L] = {};
      UNROLL for (int i = 0; i < L; ++i)
        if (o + i < shape.outputs)
          square[i] = Finisher<float>(grad, o + i)(load(sums + i * kTile), load(values + i * kTile));
      transpose<float>(square);
      Finite seen;
      UNROLL for (int i = 0; i < L; ++i)
        if (i < positions.size()) store(to + places[i] + o, square[i]), seen.show(square[i]);
      finite.show(seen.zeros);
    }
  }

  const Job& job;
  const Grid& grid;
  const Filter filter;
  const Pending grad, into;
  const bool add;
  const Shape shape;
  const Index reach, stride, tiles = grid.tiles();  // `stride` is between staged positions
  Panel panels[3 * ceil_div(Shape::kLongestRow, kWidestBackward * L)];
  Index panel_count;
  float *weights, *weight_sums;  // [inputs][rows], and [tile parts] of those
  Affine<float>* affine;
  GradSums<float>* totals;  // [tile parts][inputs]
  Arena::Private<float> staged;
};

}  // namespace sparse
