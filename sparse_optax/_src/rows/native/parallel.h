// Sharing tasks between the calling thread and a thread pool.
#pragma once

#include <cstdint>
#include <functional>

namespace sparse_optax {

struct Workers {
  int64_t count = 1;  // the calling thread included
  std::function<void(std::function<void()>)> schedule;
};

// Runs `task(0)` to `task(num_tasks - 1)`, and returns when all have finished.
// Throws std::bad_alloc if one of them did.
void ParallelFor(const Workers& workers, int64_t num_tasks,
                 const std::function<void(int64_t)>& task);

}  // namespace sparse_optax
