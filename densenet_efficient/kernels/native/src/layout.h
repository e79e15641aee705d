// How feature maps lie in memory, and how work on them is shared out.
//
// The M positions of a batch are numbered in row-major order and cut into tiles of 64. A buffer is
// [tiles][channels][64], so a prefix of its channels is contiguous within a tile, vectors run along
// positions, and no channel count wastes a lane. Positions past M in the last tile hold zeros.
#pragma once

#include "gemm.h"
#include "team.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
constexpr Index kGuardBytes = 256;
#else
#define ASAN_POISON_MEMORY_REGION(address, size) void()
#define ASAN_UNPOISON_MEMORY_REGION(address, size) void()
constexpr Index kGuardBytes = 0;
#endif

constexpr int kTile = 64;

// Python fills in the structs marked "ABI" by the order of their fields. See ../abi.py.

// ABI. Some channels of a buffer.
struct View {
  void* data;
  Index tile_stride, channels;

  template <class T>
  T* row(Index tile, Index channel) const {
    return static_cast<T*>(data) + tile * tile_stride + channel * kTile;
  }
};

// ABI. The positions of a batch; missing leading axes have size 1.
struct Grid {
  Index batch, size[3];

  Index volume() const { return size[0] * size[1] * size[2]; }
  Index positions() const { return batch * volume(); }
  Index tiles() const { return ceil_div(positions(), kTile); }
  Index filled(Index tile) const { return std::min<Index>(kTile, positions() - tile * kTile); }
  uint64_t lanes(Index tile) const { return kAllLanes >> (kTile - filled(tile)); }

  // Calls visit(lane, length, image, coordinates) for each piece of a row within a tile.
  template <class Visit>
  INLINE void walk_rows(Index tile, Visit visit) const {
    Index m = tile * kTile, image = m / volume();
    Index at[3] = {m / (size[1] * size[2]) % size[0], m / size[2] % size[1], m % size[2]};
    for (Index lane = 0, end = filled(tile), length; lane < end; lane += length) {
      length = std::min(size[2] - at[2], end - lane);
      visit(lane, length, image, at);
      if (at[2] = 0; ++at[1] < size[1]) continue;
      if (at[1] = 0; ++at[0] < size[0]) continue;
      at[0] = 0, ++image;
    }
  }

  // Calls visit(lane, image, coordinates) for each position of a tile.
  template <class Visit>
  INLINE void walk(Index tile, Visit visit) const {
    walk_rows(tile, [&](Index lane, Index length, Index image, const Index* start) {
      for (Index i = 0; i < length; ++i) {
        const Index at[3] = {start[0], start[1], start[2] + i};
        visit(lane + i, image, at);
      }
    });
  }

  Index position(Index image, Index z, Index y, Index x) const {
    return ((image * size[0] + z) * size[1] + y) * size[2] + x;
  }
};

// The coordinates of a position, and then of those after it.
struct Cursor {
  const Grid& grid;
  Index image, at[3];

  Cursor(const Grid& grid, Index m)
      : grid(grid), image(m / grid.volume()),
        at{m / (grid.size[1] * grid.size[2]) % grid.size[0], m / grid.size[2] % grid.size[1],
           m % grid.size[2]} {}

  INLINE void advance() {
    if (++at[2] < grid.size[2]) return;
    if (at[2] = 0; ++at[1] < grid.size[1]) return;
    if (at[1] = 0; ++at[0] < grid.size[0]) return;
    at[0] = 0, ++image;
  }
};

// ABI. What every kernel is given.
struct Job {
  enum Skipping : Index { kWherePaying, kAlways, kNever };  // tests choose the last two
  Grid grid;
  Index dtype;
  Threads threads;
  char* scratch;
  Index scratch_bytes;
  Skipping skipping;
};

// A block's kernels take at most this for each thread, whatever the shapes. Beside it they hold
// only what does not grow with threads or positions: a packed copy of the weights, and their sums.
constexpr Index kScratchBytes = 1 << 20;

// Carves up the caller's scratch. A kernel takes all it needs first and, if that was too much,
// returns the size it wants having written nothing.
class Arena {
 public:
  explicit Arena(const Job& job) : job_(job) {}
  ~Arena() { ASAN_UNPOISON_MEMORY_REGION(job_.scratch, job_.scratch_bytes); }

  template <class T>
  T* take(Index count) {
    Index start = used_;
    used_ += round_up(count * sizeof(T), 64) + kGuardBytes;
    if (lacking()) return nullptr;
    // To AddressSanitizer the scratch is one block, so each array needs a guard of its own.
    ASAN_POISON_MEMORY_REGION(job_.scratch + used_ - kGuardBytes, kGuardBytes);
    return reinterpret_cast<T*>(job_.scratch + start);
  }

  // One array for each thread.
  template <class T>
  struct Private {
    T* first;
    Index stride;
    T* mine() const { return first + this_member * stride; }
  };
  template <class T>
  Private<T> take_private(Index count) {
    count = round_up(count, 64);
    return {take<T>(count * job_.threads.count), count};
  }

  Index used() const { return used_; }
  Index lacking() const { return used_ > job_.scratch_bytes ? used_ : 0; }

 private:
  const Job& job_;
  Index used_ = 0;
};

// Each thread's share of some work, cut again into pieces that halve. Cores differ in speed, and the
// one that ends first takes over the small last pieces of another.
struct Taper {
  Index pieces = 1;

  Taper() = default;
  // A share has `count` items. No piece is to have fewer than `least`.
  Taper(const Job& job, Index count, Index least, Index most_pieces) {
    while (job.threads.count > 1 && pieces < std::min<Index>(most_pieces, 4) && count >> pieces >= least)
      ++pieces;
  }

  Range piece(Range share, Index i) const {
    return {share.end - (share.size() >> i), share.end - (i + 1 < pieces ? share.size() >> (i + 1) : 0)};
  }
};

// Work cut along tiles and along channels. The cut depends on the shapes and the thread count
// alone, and partial sums are added in order, so results repeat bit for bit.
struct Split {
  Index tile_count = 0, channel_count = 0, tile_parts = 1, channel_parts = 1;
  Taper taper;

  Split() = default;

  // Each part repeats some preparation, as costly as `overhead` more channels, and has at most
  // `widest` channels so that its weights stay in cache. Each cut along tiles costs `sum_bytes` a
  // channel in partial sums, for which each thread has `spare_bytes`.
  Split(const Job& job, Index channels, Index overhead, Index widest, Index sum_bytes = 1,
        Index spare_bytes = kScratchBytes / 2)
      : tile_count(job.grid.tiles()), channel_count(channels) {
    const Index threads = job.threads.count;
    const Index affordable = 1 + threads * spare_bytes / (channels * sum_bytes);
    std::pair<bool, double> best{true, INFINITY};
    for (Index rows = 1; rows <= std::min({threads, tile_count, affordable}); ++rows) {
      Index teams = threads / rows;
      Index columns = std::min(channels, round_up(ceil_div(channels, widest), teams));
      // The extra half tile stands for setting up and adding a part's own sums.
      double cost = (ceil_div(tile_count, rows) + 0.5) * (ceil_div(channels, columns) + overhead) *
                    ceil_div(columns, teams);
      const std::pair rank{rows * columns < threads, cost};  // leaving a thread idle comes last
      if (rank < best) best = rank, tile_parts = rows, channel_parts = columns;
    }
    // Scratch counts towards a step's peak, so the pieces take only half of what is left.
    taper = Taper(job, tile_count / tile_parts, 6, (affordable / tile_parts + 1) / 2);
    tile_parts *= taper.pieces;
  }

  Index parts() const { return tile_parts * channel_parts; }
  Index tile_part(Index part) const {
    return part / (channel_parts * taper.pieces) * taper.pieces + part % taper.pieces;
  }
  Range tiles(Index part) const {
    const Range whole = share(tile_count, tile_parts / taper.pieces, tile_part(part) / taper.pieces);
    return taper.piece(whole, part % taper.pieces);
  }
  Range channels(Index part) const {
    return share(channel_count, channel_parts, part / taper.pieces % channel_parts);
  }
  Index widest() const { return ceil_div(channel_count, channel_parts); }
};

// Calls visit(tile, channels) for each tile. Where tiles are few it cuts channels too, by `unit`s.
template <class Visit>
void each_tile(const Job& job, Index tiles, Index channels, Index unit, Visit visit) {
  const Index units = ceil_div(channels, unit);
  const Index cuts = std::min(units, ceil_div(job.threads.count, tiles));
  in_parallel(job.threads, tiles * cuts, [&](Index task) {
    const Range mine = share(units, cuts, task % cuts);
    visit(task / cuts, Range{mine.begin * unit, std::min(mine.end * unit, channels)});
  });
}

// A row length of an odd number of cache lines, so that rows do not compete for cache sets.
constexpr Index odd_lines(Index words) { return round_up(words, 32) + 16; }
