// out = conv(relu(norm(x))), and the statistics of out, by scatter.h.
#pragma once

#include "scatter.h"

namespace sparse {

template <class S>
class Forward {
 public:
  static bool suits(const Job& job, const View& x, const Norm& norm, const Filter& filter, Index outputs) {
    if (norm.activation.kind != Activation::kRelu || !Shape::fits(filter.size, filter.dilation, outputs))
      return false;
    // Work is cut along tiles alone, so with few of them some threads wait.
    const Index tiles = job.grid.tiles(), threads = job.threads.count;
    const double waiting = tiles < threads ? INFINITY : double(round_up(tiles, threads)) / tiles;
    return Shape{x.channels, outputs, filter.size[2]}.pays(
        job, (filter.size[2] > 1 ? 1.5 : 1) * waiting, job.grid.positions(),
        [&] { return density<S>(job.grid, x, norm); });
  }

  Forward(const Job& job, const View& x, const Filter& filter, const View& out)
      : job(job), x(x), filter(filter), out(out),
        scatter({x.channels, out.channels, filter.size[2]}, job.grid, true),
        split(job, 1, 0, 1, out.channels * sizeof(Moments), kScratchBytes / 16) {}

  Index run(const Norm& norm, void* mean, void* var) {
    Arena arena(job);
    weights = arena.take<float>(scatter.shape.size());
    affine = arena.take<Affine<float>>(x.channels);
    auto* moments = arena.take<Moments>(split.tile_parts * out.channels);
    scratch = arena.take_private<float>(scatter.scratch_size());
    if (arena.lacking()) return arena.lacking();

    fill_affine(norm, x.channels, affine);
    Team::run(job.threads, [&](Team& team) {
      team.each_small(ceil_div(x.channels, L), [&](Index i) {
        if (!Scatter::pack(scatter.shape, filter, i * L, weights)) never_skipped = kAllLanes;
      });
      team.each(split.parts(), [&](Index part) {
        run_part(split.tiles(part), mean ? moments + part * out.channels : nullptr);
      });
    });
    if (mean) write_statistics<float>(moments, split.tile_parts, out.channels, mean, var);
    return 0;
  }

  // Vectors run along positions here, so each lane builds the two halves of its own mask.
  __attribute__((noinline)) void stage(Index first, Index c, float* values, uint64_t* masks) const {
    using Half = Vec<uint32_t>;
    const Index depth = std::min<Index>(kTile, x.channels - c), stride = scatter.channel_stride;
    const S* const from = x.row<S>(first / kTile, c) + first % kTile;
    const Affine<float>* const affines = affine + c;
    Half halves[2][kGroup / L] = {};
    UNROLL for (int half = 0; half < 2; ++half) {
      Half bit = splat(1u);
      for (Index i = 32 * half, end = std::min(depth, i + 32); i < end; ++i, bit += bit) {
        const Affine<float> own = affines[i];
        UNROLL for (int v = 0; v < kGroup / L; ++v) {
          const V y = relu(own(load(from + i * kTile + v * L)));
          store(values + i * stride + v * L, y);
          halves[half][v] = y != 0 ? halves[half][v] | bit : halves[half][v];
        }
      }
    }
    const uint64_t forced = never_skipped.load(std::memory_order_relaxed) >> (kTile - depth);
    constexpr LaneNumbers<float> lanes;
    UNROLL for (int v = 0; v < kGroup / L; ++v, masks += L) {
      const Half low = halves[0][v], high = halves[1][v];
      store(masks, bits_as<Vec<uint64_t>>(interleave<uint32_t, 0>(low, high, lanes)) | forced);
      store(masks + L / 2, bits_as<Vec<uint64_t>>(interleave<uint32_t, 1>(low, high, lanes)) | forced);
    }
  }

  // A tile's chunk is contiguous, so each position fetches one channel of it.
  Ahead upcoming(Index m, Index c) const {
    constexpr Index step = kTile * sizeof(S);
    m = std::clamp<Index>(m, 0, job.grid.positions() - 1);
    return {reinterpret_cast<uintptr_t>(x.row<S>(m / kTile, c)) + m % kTile * step, step};
  }

 private:
  void run_part(Range tiles, Moments* moments) const {
    alignas(64) static constexpr float kNoBias[Shape::kLongestRow] = {};
    if (moments) std::fill_n(moments, out.channels, Moments{});
    const Index strips = ceil_div(tiles.size(), scatter.strip / kTile);
    for (Index i = 0; i < strips; ++i) {
      const Range some = share(tiles.size(), strips, i), strip{tiles.begin + some.begin, tiles.begin + some.end};
      const Range positions{strip.begin * kTile, std::min(strip.end * kTile, job.grid.positions())};
      const Results results = scatter.convolve(positions, weights, *this, {kNoBias}, scratch.mine());
      for (Index o = 0; o < out.channels; o += L) {
        const Range channels{o, std::min(o + L, out.channels)};
        write(results, strip, positions.size(), channels);
        for (Index c = channels.begin; moments && c < channels.end; ++c)
          moments[c].measure<S>(job.grid, out, strip, c);
      }
    }
  }

  // Transposes one vector of each of `count` positions into the strip, and zeros after them.
  __attribute__((noinline)) void write(Results results, Range strip, Index count, Range channels) const {
    const float* const from = results.data + channels.begin;
    for (Index i = 0; i < strip.size() * kTile; i += L) {
      V square[L];
      UNROLL for (int r = 0; r < L; ++r) square[r] = i + r < count ? load(from + results.places[i + r]) : V{};
      transpose<float>(square);
      S* const to = out.row<S>(strip.begin + i / kTile, channels.begin) + i % kTile;
      UNROLL for (int r = 0; r < L; ++r)
        if (r < channels.size()) store(to + r * kTile, square[r]);
    }
  }

  const Job& job;
  const View x;
  const Filter filter;
  const View out;
  const Scatter scatter;
  const Split split;
  float* weights;
  Affine<float>* affine;
  std::atomic<uint64_t> never_skipped{0};
  Arena::Private<float> scratch;
};

}  // namespace sparse
