// Sets how this thread treats denormal numbers, and puts its own setting back afterwards.
#pragma once

#include <cstdint>

class FloatMode {
 public:
  explicit FloatMode(uint64_t mode) : saved_(current()) {
    if (mode != saved_) set(mode);
  }
  FloatMode(const FloatMode&) = delete;
  ~FloatMode() {
    if (current() != saved_) set(saved_);
  }

  // The mode that this thread had before it began flushing.
  static uint64_t own() { return current() & ~added_; }

#if defined(__x86_64__)
  static uint64_t current() {
    uint32_t mode;
    __asm__ volatile("stmxcsr %0" : "=m"(mode) : : "memory");
    return mode;
  }

 private:
  static constexpr uint64_t kFlush = 0x8040;
  static void set(uint32_t mode) { __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
#elif defined(__aarch64__)
  static uint64_t current() {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode) : : "memory");
    return mode;
  }

 private:
  static constexpr uint64_t kFlush = 1 << 24;
  static void set(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static uint64_t current() { return 0; }

 private:
  static constexpr uint64_t kFlush = 0;
  static void set(uint64_t) {}
#endif

  friend class Flushing;
  static inline thread_local uint64_t added_ = 0;
  const uint64_t saved_;
};

// Reads and writes denormals as zero, if asked. Weight decay leaves many among trained weights, and
// some processors take a hundred cycles for each product with one.
class Flushing {
 public:
  explicit Flushing(bool asked) : mode_(FloatMode::current() | (asked ? FloatMode::kFlush : 0)) {
    FloatMode::added_ = FloatMode::current() & ~mode_.saved_;
  }
  ~Flushing() { FloatMode::added_ = 0; }

 private:
  const FloatMode mode_;
};
