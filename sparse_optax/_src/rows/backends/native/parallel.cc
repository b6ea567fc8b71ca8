#include "parallel.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <memory>
#include <new>
#include <thread>

namespace sparse_optax {
namespace {

// A job may outlive `ParallelFor`, since a pool thread may start after all the work is done.
struct Job {
  const std::function<void(int64_t)>* task;
  int64_t num_tasks;
  std::fenv_t environment;
  std::atomic<int64_t> next{0}, finished{0};
  std::atomic<bool> out_of_memory{false};

  void Work() {
    for (int64_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < num_tasks;) {
      try {
        (*task)(i);
      } catch (const std::bad_alloc&) {
        out_of_memory = true;
      }
      finished.fetch_add(1, std::memory_order_release);
    }
  }

  // Denormals must be treated as the caller treats them, whichever thread runs.
  void Help() {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&environment);
    Work();
    std::fesetenv(&own);
  }
};

}  // namespace

void ParallelFor(const Workers& workers, int64_t num_tasks,
                 const std::function<void(int64_t)>& task) {
  // Waking a thread takes about as long as a task, so each thread should get at least two.
  const int64_t helpers = std::min(workers.count, num_tasks / 2) - 1;
  if (helpers <= 0) {
    for (int64_t i = 0; i < num_tasks; ++i) task(i);
    return;
  }
  const auto job = std::make_shared<Job>();
  job->task = &task;
  job->num_tasks = num_tasks;
  std::fegetenv(&job->environment);
  for (int64_t i = 0; i < helpers; ++i) workers.schedule([job] { job->Help(); });
  job->Work();
  // This waits only for tasks that are running, so a busy pool cannot deadlock it.
  while (job->finished.load(std::memory_order_acquire) < num_tasks) {
    std::this_thread::yield();
  }
  if (job->out_of_memory) throw std::bad_alloc();
}

}  // namespace sparse_optax
