// What the probe does at the moments when it holds the GIL and the program's objects are whole:
// around backward, after a step, between bytecodes, at an out-of-memory error and at the end.
// Each kind of work has a share of the run's time, and is put off when that is spent.
#pragma once

#include "census.h"
#include "cuda_feed.h"
#include "host_sample.h"

namespace gradtrace {

// Nodes that the engine is running, on all threads. A census waits for a moment when there are none
// but its own thread's, since they release their saved tensors without our lock.
inline std::atomic<int> evaluating{0};
inline std::atomic<bool> reading_nodes{false};

// Keeps other threads from starting on a node while it lives. It is made under the probe's lock.
class EnginePause {
 public:
  EnginePause() { reading_nodes = true; }
  ~EnginePause() { reading_nodes = false; }
  bool is_quiet() const { return evaluating <= backward.depth; }
};

class Budget {
 public:
  int64_t spent = 0;

  bool allows(int64_t since, int64_t cost) const { return (spent + cost) * kShare <= nanoseconds() - since; }

  // Returns what work cost, in the thread's own time, which a busy machine does not inflate.
  template <class Work>
  int64_t spend(Work&& work) {
    int64_t start = nanoseconds(CLOCK_THREAD_CPUTIME_ID);
    work();
    int64_t cost = nanoseconds(CLOCK_THREAD_CPUTIME_ID) - start;
    spent += cost;
    return cost;
  }

 private:
  static constexpr int64_t kShare = 100;
};

// Tells when memory has kept reaching new heights. A census is then taken whatever it costs, since the
// holder may be a local that is gone by the end. Each takes twice as many heights as the last, so they are few.
class Climb {
 public:
  void note(int64_t bytes, size_t count) {
    heights_ += bytes > most_bytes_ || count > most_count_;
    most_bytes_ = std::max(most_bytes_, bytes);
    most_count_ = std::max(most_count_, count);
  }

  bool is_unseen() const { return heights_ >= patience_; }

  void seen() {
    if (is_unseen()) patience_ *= 2;
    heights_ = 0;
  }

 private:
  int64_t most_bytes_ = 0;
  size_t most_count_ = 0;
  uint64_t heights_ = 0, patience_ = 4;
};

class SafePoints {
 public:
  enum class Occasion { backward_start, backward_end, step, pending_call, request, out_of_memory, end };

  int64_t started = 0;
  bool began_midway = false;

  // Does what is due. `pinned` outlives the probe's lock, under which this runs.
  void pass(Occasion occasion, PinnedNodes& pinned) {
    bool is_tick = advance(occasion);
    bool is_last = occasion == Occasion::out_of_memory || occasion == Occasion::end;
    if (is_last || occasion == Occasion::request || (is_tick && is_sample_due())) sample();
    if (is_tick) pace.looked(blocks.live.size());
    if (is_tick) climb_.note(blocks.live_bytes, live_count());
    if (!kHeapIsReadable) return;
    CollectorPause no_collection;
    if (!take_census_if_due(occasion, is_tick, pinned) && occasion != Occasion::backward_start)
      scan_roles_if_affordable();
  }

  // Writes all live state again, once a stalled recorder has caught up. CUDA's blocks follow from
  // cuda_feed::restate, which cannot run under the lock.
  template <class RestateCuda>
  void resume(PinnedNodes& pinned, RestateCuda&& restate_cuda) {
    EnginePause pause;
    if (!pause.is_quiet() || !output.resume()) return;
    Record checkpoint{Kind::checkpoint};
    checkpoint.flags = kCheckpointReset;
    output.emit(checkpoint);
    blocks.restate_host();
    restate_cuda();
    pinned.pin_all();
    int64_t now = nanoseconds();
    pinned.each([&](Node* node) { nodes.announce(*nodes.watch_of(node), now); });
    pinned.each([&](Node* node) {
      if (nodes.describe(*nodes.watch_of(node), now)) nodes.describe_python(node);
    });
    if (kHeapIsReadable) roles.scan();
    output.emit({Kind::checkpoint_end});
  }

 private:
  // Censuses that may exceed the budget, besides the one at the end.
  static constexpr int kFreeCensuses = 3;
  static constexpr int kFreeSamples = 32;
  static constexpr int64_t kLongestWithoutCensus = 60'000'000'000;

  // Ticks are steps; in a program that takes none, calls of backward; failing those, pending calls.
  bool advance(Occasion occasion) {
    if (occasion == Occasion::step) backwards_since_step_ = 0;
    bool steps_are_absent = occasion == Occasion::backward_start && backwards_since_step_++ > 0;
    bool is_tick = occasion == Occasion::step || occasion == Occasion::pending_call || steps_are_absent;
    ticks_ += is_tick;
    return is_tick;
  }

  // Samples thin out with the run's age, to one in a quarter of a second.
  bool is_sample_due() const {
    int64_t now = nanoseconds();
    int64_t spacing = samples_ < 256 ? 0 : std::min<int64_t>((now - started) / 512, 250'000'000);
    return samples_ < kFreeSamples || (now - sampled_at_ >= spacing && sampling_.allows(started, sample_cost_));
  }

  void sample() {
    sample_cost_ = sampling_.spend(host_sample::take);
    sampled_at_ = nanoseconds();
    samples_++;
  }

  void scan_roles_if_affordable() {
    if (scans_++ < kFreeSamples || scanning_.allows(started, 0)) scanning_.spend([] { roles.scan(); });
  }

  static size_t live_count() { return blocks.live.size() + nodes.live_count; }

  bool has_grown() const {
    return live_count() > count_at_census_ + count_at_census_ / 4 + 4 ||
           blocks.live_bytes > bytes_at_census_ + bytes_at_census_ / 4;
  }

  bool take_census_if_due(Occasion occasion, bool is_tick, PinnedNodes& pinned) {
    bool is_last = occasion == Occasion::out_of_memory || occasion == Occasion::end;
    bool is_first = !censuses_ && (occasion != Occasion::pending_call || pace.met_new_model);
    bool is_due =
        pace.met_new_model ||
        (is_tick && (ticks_ >= next_tick_ || has_grown() || nanoseconds() - census_at_ > kLongestWithoutCensus));
    if (occasion == Occasion::end && !live_count() && !censuses_) return false;
    // A program that catches one out-of-memory error after another gets a census of the first few.
    bool is_owed = occasion == Occasion::end || occasion == Occasion::request ||
                   (occasion == Occasion::out_of_memory && failures_++ < kFreeCensuses);
    bool is_needed = is_owed || (is_tick && climb_.is_unseen());
    if (!is_needed && !((is_due || is_first || is_last) && can_afford(partial_cost_, is_first || has_doubled())))
      return false;

    EnginePause pause;
    if (!pause.is_quiet()) return false;
    pinned.pin_all();
    // Walking a forked process's whole heap would mostly be walking its parent's.
    if (is_owed && !output.forked_from) {
      take(pinned, false, occasion == Occasion::end ? kCensusFinal : 0);
      return true;
    }
    partial_cost_ = census_.spend([&] { take(pinned, true, occasion == Occasion::end ? kCensusFinal : 0); });
    // What the user's own names do not explain, and keeps growing, is held by a library or is garbage.
    bool is_puzzling = is_tick && puzzling_rises_ >= 2 && unexplained_ > 2 * unexplained_at_full_;
    if (is_puzzling && can_afford(full_cost_, true)) {
      unexplained_at_full_ = unexplained_;
      full_cost_ = census_.spend([&] { take(pinned, false, 0); });
      if (!census_.allows(started, 0)) census_.spent -= full_cost_;  // it was a free one
    }
    return true;
  }

  bool has_doubled() const { return ticks_ >= 4 && ticks_ >= 2 * ticks_at_census_ && has_grown(); }

  bool can_afford(int64_t cost, bool is_needed) {
    return census_.allows(started, cost) || (is_needed && free_censuses_-- > 0);
  }

  void take(const PinnedNodes& pinned, bool partial, uint8_t flags) {
    PyThreadState* first_thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
    bool is_alone = !PyThreadState_Next(first_thread);
    Census census(pinned, {partial, !output.forked_from && (is_alone || (began_midway && !censuses_))});
    census.find_models();
    roles.scan();
    census.write(flags);
    if (partial) {
      size_t unexplained = census.unexplained();
      puzzling_rises_ = unexplained > unexplained_ ? puzzling_rises_ + 1 : 0;
      unexplained_ = unexplained;
    }
    censuses_++;
    climb_.seen();
    pace.met_new_model = false;
    census_at_ = nanoseconds();
    ticks_at_census_ = ticks_;
    next_tick_ = ticks_ + 1 + ticks_ / 3;
    count_at_census_ = std::max(live_count(), count_at_census_ / 2);
    bytes_at_census_ = std::max(blocks.live_bytes, bytes_at_census_ / 2);
  }

  Budget sampling_, scanning_, census_;
  Climb climb_;
  int64_t sample_cost_ = 0, partial_cost_ = 0;
  int64_t full_cost_ = 100'000'000;  // about what it takes after `import torch`, until measured
  int64_t sampled_at_ = 0, census_at_ = 0, bytes_at_census_ = 0;
  uint64_t ticks_ = 0, next_tick_ = 0, ticks_at_census_ = 0, backwards_since_step_ = 0;
  uint64_t samples_ = 0, scans_ = 0, censuses_ = 0, failures_ = 0;
  size_t count_at_census_ = 0, unexplained_ = 0, unexplained_at_full_ = 0;
  int puzzling_rises_ = 0;
  int64_t free_censuses_ = kFreeCensuses;
};

inline SafePoints& safe_points = immortal<SafePoints>();
using Occasion = SafePoints::Occasion;

// Passes a safe point, and then runs `after` under the same hold of the lock. It needs the GIL.
template <class After>
void at_safe_point(Occasion occasion, After&& after) {
  if (!recording || PyErr_Occurred()) return;
  bool is_stalled = false;
  record_with([&] { is_stalled = output.is_stalled(); });
  if (is_stalled) {
    PinnedNodes pinned;
    cuda_feed::with_snapshot(
        [&](auto&& restate_cuda) { record_with([&] { safe_points.resume(pinned, restate_cuda); }); });
  }
  PinnedNodes pinned;
  record_with([&] {
    if (!output.is_stalled()) safe_points.pass(occasion, pinned);
    after();
  });
}

inline void at_safe_point(Occasion occasion) {
  at_safe_point(occasion, [] {});
}

}  // namespace gradtrace
