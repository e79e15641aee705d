// Runs a frozen network's stages, all in one call.
//
// With an image for every thread, each takes its own through all the stages: no thread waits, and
// its maps stay in cache. The images left over, and large ones, are shared out stage by stage.
#pragma once

#include "../buffers.h"
#include "direct.h"
#include "pooling.h"
#include "squares.h"
#ifdef SKIPS_ZEROS
#include "skipping.h"
#endif

namespace frozen {

// ABI. The input is copied to `first`, and the output from `last`.
struct Program {
  const Stage* stages;
  Index count, inputs, outputs;
  Slot first, last;
};

template <class R>
class Runner {
  static constexpr Index kCachedBytes = 1 << 20;  // small images go together, up to this
  static constexpr Index kLargeBytes = 16 << 20;  // large ones go one at a time

 public:
  Runner(const Job& job, const Program& program, const Strided& input, const Strided& output)
      : job(job), program(program), input(input), output(output) {
    Grid grid = job.grid;
    sizes[program.first.buffer] = grid.volume() * program.first.stride;
    for (const Stage* stage = program.stages; stage != program.stages + program.count; ++stage) {
#ifdef SKIPS_ZEROS
      if (stage->kind == Stage::kSkipping) scratch_size = std::max(scratch_size, Skipping::scratch_size(*stage, grid));
#endif
      Index& size = sizes[stage->target.buffer];
      grid = stage->result(grid), size = std::max(size, grid.volume() * stage->target.stride);
    }
    for (Index& size : sizes) size = round_up(size, 16) + 16;  // the last vector read may overhang
  }

  Index run() {
    const Index threads = job.threads.count, batch = job.grid.batch;
    const Index bytes = (sizes[0] + sizes[1]) * sizeof(R);
    const Index group = std::clamp<Index>(kCachedBytes / bytes, 1, ceil_div(batch, threads));
    const Index held = bytes > kLargeBytes ? 1 : std::min(batch, group * threads);
    const Index alone = held == group * threads ? batch / threads * threads : 0;
    Arena arena(job);
    R* buffers = arena.take<R>(held * (sizes[0] + sizes[1]));
    scratch = arena.take_private<R>(scratch_size);
    if (arena.lacking()) return arena.lacking();

    Team::run(job.threads, [&](Team& team) {
      const Index groups = round_up(ceil_div(alone, group), threads);
      if (groups)
        team.each(groups, [&](Index task) {
          R* mine = buffers + this_member * group * (sizes[0] + sizes[1]);
          run_images(nullptr, share(alone, groups, task), mine);
        });
      for (Index first = alone; first < batch; first += held)
        run_images(&team, {first, std::min(first + held, batch)}, buffers);
    });
    return 0;
  }

 private:
  // With no team this thread does every task.
  void run_images(Team* team, Range images, R* buffers) const {
    const Index threads = team ? team->size() : 1;
    auto phase = [&](Index tasks, auto task) {
      if (team) return team->each(tasks, task);
      for (Index i = 0; i < tasks; ++i) task(i);
    };
    auto perform = [&](const auto& work) {
      phase(work.tasks(), [&, mine = scratch.mine()](Index task) { work.run(task, mine); });
    };
    Grid grid = job.grid;
    grid.batch = images.size();
    auto map = [&](Slot slot) -> Map<R> {
      return {buffers + slot.buffer * images.size() * sizes[0] + slot.first_channel, slot.stride, grid};
    };

    perform(Copy<true>(input, images.begin, map(program.first), program.inputs, threads));
    for (const Stage* stage = program.stages; stage != program.stages + program.count; ++stage) {
      const Map<R> x = map(stage->source);
      grid = stage->result(grid);
      if (stage->kind == Stage::kDirect)
        perform(Direct<R>(*stage, x, map(stage->target), threads));
      else if (stage->kind == Stage::kWinograd)
        perform(Squares<R>(*stage, x, map(stage->target), threads));
      else if (stage->kind != Stage::kSkipping)
        perform(Pooling<R>(*stage, x, map(stage->target), threads));
#ifdef SKIPS_ZEROS
      else if constexpr (std::is_same_v<R, float>)
        perform(Skipping(*stage, x, map(stage->target), threads));
#endif
    }
    perform(Copy<false>(output, images.begin, map(program.last), program.outputs, threads));
  }

  // Copies a tensor's images, from `first` on, into a map if Load, and the other way if not.
  template <bool Load>
  struct Copy {
    static constexpr int L = kLanes<R>;
    const Strided tensor;
    const Index first;
    const Map<R> map;
    const Cut cut;

    Copy(const Strided& tensor, Index first, const Map<R>& map, Index channels, Index threads)
        : tensor(tensor), first(first), map(map),
          cut(threads, map.grid.positions(), 16, 256, channels, channels) {}

    Index tasks() const { return cut.tasks(); }

    void run(Index task, R*) const {
      const Range rows = cut.rows_of(task), channels = cut.columns_of(task);
      const Index volume = map.grid.volume();
      for (Index row = rows.begin, count; row < rows.end; row += count) {
        count = std::min({Index(L), rows.end - row, volume - row % volume});
        R* values = static_cast<R*>(tensor.data) + (first + row / volume) * tensor.image_stride +
                    row % volume * tensor.position_stride;
        Index c = channels.begin;
        for (; c + L <= channels.end && tensor.channel_stride == 1; c += L)
          for (Index i = 0; i < count; ++i)
            move_vector<Load>(values + i * tensor.position_stride + c, map.at(row + i) + c);
        for (; c + L <= channels.end && tensor.position_stride == 1 && count == L; c += L)
          turn(values + c * tensor.channel_stride, map.at(row) + c);
        for (; c < channels.end; ++c)
          for (Index i = 0; i < count; ++i) {
            R& value = values[c * tensor.channel_stride + i * tensor.position_stride];
            Load ? map.at(row + i)[c] = value : value = map.at(row + i)[c];
          }
      }
    }

    INLINE void turn(R* values, R* rows) const {
      Vec<R> square[L];
      UNROLL for (int i = 0; i < L; ++i)
        square[i] = load(Load ? values + i * tensor.channel_stride : rows + i * map.stride);
      transpose<R>(square);
      UNROLL for (int i = 0; i < L; ++i)
        store(Load ? rows + i * map.stride : values + i * tensor.channel_stride, square[i]);
    }
  };

  const Job& job;
  const Program& program;
  const Strided input, output;
  Index sizes[2] = {};  // of the two buffers, for one image
  Index scratch_size = std::max(Direct<R>::kScratch, Squares<R>::kScratch);
  Arena::Private<R> scratch;
};

template <class R>
Index pack_weights(const Stage& stage, const void* from, void* to) {
#ifdef SKIPS_ZEROS
  if (stage.kind == Stage::kSkipping) return Skipping::pack(stage, from, static_cast<float*>(to));
#endif
  const Weights<R> weights(stage);
  if (to) weights.pack(static_cast<const R*>(from), stage.outputs, static_cast<R*>(to));
  return weights.size();
}

}  // namespace frozen

// Returns whether a stage should skip its inputs' zeros, if they have that share of nonzeros.
EXPORT de_skips([[maybe_unused]] const Job& job, [[maybe_unused]] const frozen::Stage& stage,
                [[maybe_unused]] const double& density) {
#ifdef SKIPS_ZEROS
  return job.dtype == 0 && frozen::Skipping::suits(job, stage, density);
#else
  return 0;
#endif
}

// Unlike the rest it returns how many values the packed weights have. `to` may be null.
EXPORT de_pack(const Job& job, const frozen::Stage& stage, const void* from, void* to) {
  return (job.dtype == 0 ? frozen::pack_weights<float> : frozen::pack_weights<double>)(stage, from, to);
}

EXPORT de_run_frozen(const Job& job, const frozen::Program& program, const Strided& input,
                     const Strided& output) {
  const Flushing flushing(job.dtype == 0);
  return job.dtype == 0 ? frozen::Runner<float>(job, program, input, output).run()
                        : frozen::Runner<double>(job, program, input, output).run();
}
