// Shares work among torch's own threads. The library has no threads and no OpenMP of its own.
//
// torch lends a parallel loop but no barrier, and may run the loop's turns one after another. So a
// thread never waits for other threads, only for tasks that they have begun. One that is late, as
// on a busy machine, finds that the others have done its share.
#pragma once

#include <atomic>
#include <thread>

#include "float_mode.h"
#include "simd.h"

// ABI. torch_parallel_for, of torch's stable C interface.
using ParallelFor = int32_t (*)(Index begin, Index end, Index grain,
                                void (*body)(Index begin, Index end, void* context), void* context);

// ABI.
struct Threads {
  Index count;
  ParallelFor run;
  mutable Index fewest_tasks;  // lowered to the least that a phase had to share out
};

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

constexpr Range share(Index count, Index parts, Index part) {
  return {count * part / parts, count * (part + 1) / parts};
}

// Which thread of its team this is.
static thread_local Index this_member = 0;

// One thread's place in a team. All go through the same phases, and do nothing outside a task.
class Team {
  static constexpr Index kQueues = 128;
  struct alignas(64) Counter {
    std::atomic<Index> value;
  };
  struct Board {
    Counter done;             // the tasks of all phases that have finished
    Counter queues[kQueues];  // a phase's number in the high half, its tasks taken in the low
  };

 public:
  // Calls body(team) once for each thread.
  template <class Body>
  static void run(const Threads& threads, Body body) {
    Board board;
    board.done.value.store(0, std::memory_order_relaxed);
    for (Index q = 0; q < std::min(threads.count, kQueues); ++q)
      board.queues[q].value.store(0, std::memory_order_relaxed);
    const uint64_t mode = FloatMode::current();
    auto turn = [&](Index member) {
      const FloatMode callers(mode);
      Team team(threads, board, this_member = member);
      body(team);
    };
    if (threads.count == 1) return turn(0);
    // Whoever comes first leaves only when every task is taken, so one turn a thread is enough.
    auto turns = [](Index begin, Index, void* context) {
      (*static_cast<decltype(turn)*>(context))(begin);
    };
    // torch may start threads now, and they would inherit this one's mode for good.
    const FloatMode inherited(FloatMode::own());
    if (threads.run(0, threads.count, 1, turns, &turn) != 0) turn(0);
  }

  Index size() const { return threads_.count; }

  // A phase: task(0) ... task(count - 1), which begin when the phase before has ended.
  template <class Task>
  INLINE void each(Index count, Task task) {
    if (member_ == 0) threads_.fewest_tasks = std::min(threads_.fewest_tasks, count);
    phase(count, task);
  }

  // A phase of items too small to be a task each, such as packing one row of weights.
  template <class Item>
  INLINE void each_small(Index count, Item item) {
    const Index tasks = std::min(count, size());
    phase(tasks, [&](Index task) {
      const Range items = share(count, tasks, task);
      for (Index i = items.begin; i < items.end; ++i) item(i);
    });
  }

 private:
  Team(const Threads& threads, Board& board, Index member)
      : threads_(threads), board_(board), member_(member) {}

  template <class Task>
  INLINE void phase(Index count, Task task) {
    phase(count, [](void* task, Index i) { (*static_cast<Task*>(task))(i); }, &task);
  }

  // A thread takes its own share first, which is likely in its cache, and then the others'.
  __attribute__((noinline)) void phase(Index count, void (*task)(void*, Index), void* context) {
    if (size() == 1) {
      for (Index i = 0; i < count; ++i) task(context, i);
      return;
    }
    for (int spins = 0; done() < before_; ++spins) spins < 2000 ? pause() : std::this_thread::yield();
    before_ += count, ++phase_;
    const Index queues = std::min(size(), kQueues);
    for (Index step = 0; step < queues && (step == 0 || done() < before_); ++step) {
      const Index queue = (member_ + step) % queues;
      const Range tasks = share(count, queues, queue);
      Index finished = 0;
      for (Index i; (i = take(queue, tasks.size())) >= 0; ++finished) task(context, tasks.begin + i);
      if (finished) board_.done.value.fetch_add(finished, std::memory_order_release);
    }
  }

  Index done() const { return board_.done.value.load(std::memory_order_acquire); }

  // The next of a queue's `count` tasks in this phase, or -1.
  Index take(Index queue, Index count) const {
    std::atomic<Index>& state = board_.queues[queue].value;
    const Index first = phase_ << 32;
    for (Index seen = state.load(std::memory_order_relaxed);;) {
      const Index next = std::max(seen, first);
      if (next - first >= count) return -1;
      if (state.compare_exchange_weak(seen, next + 1, std::memory_order_relaxed)) return next - first;
    }
  }

  static void pause() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
  }

  const Threads& threads_;
  Board& board_;
  const Index member_;
  Index phase_ = 0, before_ = 0;
};

// A kernel of one phase.
template <class Task>
void in_parallel(const Threads& threads, Index count, Task task) {
  Team::run(threads, [&](Team& team) { team.each(count, task); });
}
