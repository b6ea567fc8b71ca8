// Sharing tasks between the calling thread and a thread pool.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

namespace sparse_optax {

struct Workers {
  int64_t count = 1;  // the calling thread included
  std::function<void(std::function<void()>)> schedule;
};

// Enough ids to amortise the start of a task, and few enough to balance the threads.
inline int64_t IdsPerTask(int64_t bytes_per_id, int64_t num_ids) {
  const int64_t most = std::clamp<int64_t>(num_ids / 32, 512, 2048);
  return std::clamp<int64_t>((128 << 10) / (bytes_per_id + 1), 16, most);
}

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Runs `task(0)` to `task(num_tasks - 1)`, and returns when all have finished.
// Tasks start in order, so one may wait for an earlier one.
// Throws std::bad_alloc if one of them did.
void ParallelFor(const Workers& workers, int64_t num_tasks,
                 const std::function<void(int64_t)>& task);

}  // namespace sparse_optax
