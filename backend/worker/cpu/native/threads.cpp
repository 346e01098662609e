// One pool of threads for all kernels.
//
// Python builds the next step's graph on a thread of its own meanwhile, so a helper often has no
// core. Tasks are therefore taken, not assigned, and the caller never waits for a helper that has
// not begun.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "kernels.h"

namespace kernels {
namespace {

// Longer than the pause between two products of one step, and far shorter than between two
// requests.
constexpr auto SPIN = std::chrono::microseconds(500);
// Less work than this is done before a helper would have noticed it.
constexpr size_t MULTIPLICATIONS_PER_THREAD = 1 << 15;

struct Pool {
  int threads = 1;
  std::atomic<bool> in_use{false};
  const std::function<void(int)>* task = nullptr;
  int count = 0;
  std::atomic<int> untaken{0}, unfinished{0}, sleepers{0};
  std::mutex mutex;
  std::condition_variable wake;

  void work() {
    for (int left = untaken; left > 0;) {
      if (!untaken.compare_exchange_weak(left, left - 1)) continue;
      (*task)(count - left);
      unfinished--;
      left = untaken;
    }
  }

  void help() {
    while (true) {
      auto until = std::chrono::steady_clock::now() + SPIN;
      while (untaken == 0 && std::chrono::steady_clock::now() < until) std::this_thread::yield();
      if (untaken == 0) {
        std::unique_lock lock(mutex);
        sleepers++;
        wake.wait(lock, [this] { return untaken > 0; });
        sleepers--;
      }
      work();
    }
  }
};

// Never destroyed, since its threads run until the process ends.
Pool& pool = *new Pool;

}  // namespace

int threads_for(size_t multiplications) {
  return std::clamp<size_t>(multiplications / MULTIPLICATIONS_PER_THREAD, 1, pool.threads);
}

void in_parallel(int count, const std::function<void(int)>& task) {
  if (count == 1 || pool.threads == 1 || pool.in_use.exchange(true)) {
    for (int number = 0; number < count; number++) task(number);
    return;
  }
  pool.task = &task;
  pool.count = pool.unfinished = count;
  pool.untaken = count;
  if (pool.sleepers) {
    std::lock_guard lock(pool.mutex);
    pool.wake.notify_all();
  }
  pool.work();
  while (pool.unfinished) std::this_thread::yield();
  pool.in_use = false;
}

extern "C" void start_threads(int threads) {
  for (; pool.threads < threads; pool.threads++) std::thread([] { pool.help(); }).detach();
}

}  // namespace kernels
