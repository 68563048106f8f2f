// Helper threads that spin between the calls of a pass and sleep when there are none.
#pragma once

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "vectors.h"

namespace specjax {

class Pool {
 public:
  // Never destroyed, because its threads outlive `main`.
  static Pool& instance() {
    static Pool* pool = new Pool;
    return *pool;
  }

  // Called once, before any work. The calling thread of `run` counts as one of them.
  void start(int threads) {
    std::lock_guard<std::mutex> turn(turn_);
    if (shares_.size() > 1) return;
    shares_ = std::vector<Share>(threads);
    try {
      for (int id = 1; id < threads; ++id) std::thread([this, id] { serve(id); }).detach();
    } catch (const std::system_error&) {
      // The threads that did start take the shares of those that could not.
    }
  }

  Index threads() const { return shares_.size(); }

  // Calls `task(i)` for each i below `count`. A thread takes a run of neighbouring tasks, so that
  // it reads memory in order, and then helps the others. Nobody waits for a thread that is asleep.
  template <typename Task>
  void run(Index count, const Task& task) {
    if (count < 2 || threads() < 2) {
      for (Index i = 0; i < count; ++i) task(i);
      return;
    }
    std::lock_guard<std::mutex> turn(turn_);
    task_ = &task;
    call_ = [](const void* task, Index i) { (*static_cast<const Task*>(task))(i); };
    std::fegetenv(&rounding_);  // XLA flushes denormals, and every thread must do the same.
    for (Index id = 0; id < threads(); ++id) {
      shares_[id].next.store(count * id / threads(), std::memory_order_relaxed);
      shares_[id].end = count * (id + 1) / threads();
    }
    open_ = ++jobs_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(bed_);
      alarm_.notify_all();
    }
    work(0);
    open_ = 0;
    for (Index spins = 0; inside_ > 0; ++spins) relax(spins);
  }

 private:
  struct alignas(128) Share {
    std::atomic<Index> next{0};
    Index end = 0;
  };

  static constexpr std::chrono::milliseconds kPatience{2};

  static void relax(Index spins) {
    if (spins > 1000) return std::this_thread::yield();  // Someone else may need this core.
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  void work(Index id) {
    for (Index offset = 0; offset < threads(); ++offset) {
      Share& share = shares_[(id + offset) % threads()];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const Index i = share.next.fetch_add(1, std::memory_order_relaxed);
        if (i < share.end) call_(task_, i);
      }
    }
  }

  void serve(int id) {
    for (Index job = 0;;) {
      job = await(job);
      ++inside_;
      if (open_ == job) {  // Otherwise the job ended first, and its task is gone.
        std::fesetenv(&rounding_);
        work(id);
      }
      --inside_;
    }
  }

  // The number of the next open job after `last`.
  Index await(Index last) {
    for (;;) {
      const auto deadline = std::chrono::steady_clock::now() + kPatience;
      for (Index spins = 0; spins < 1000 || std::chrono::steady_clock::now() < deadline; ++spins) {
        if (const Index job = open_; job > last) return job;
        relax(spins);
      }
      std::unique_lock<std::mutex> lock(bed_);
      ++sleepers_;
      if (open_ <= last) alarm_.wait(lock);
      --sleepers_;
    }
  }

  std::mutex turn_, bed_;
  std::condition_variable alarm_;
  std::vector<Share> shares_ = std::vector<Share>(1);
  const void* task_ = nullptr;
  void (*call_)(const void*, Index) = nullptr;
  std::fenv_t rounding_;
  Index jobs_ = 0;
  alignas(128) std::atomic<Index> open_{0};  // the number of the running job, or 0
  alignas(128) std::atomic<int> inside_{0};
  alignas(128) std::atomic<int> sleepers_{0};
};

}  // namespace specjax
