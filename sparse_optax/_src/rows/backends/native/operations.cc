#include "operations.h"

#include <algorithm>
#include <cstring>

#include "prefetch.h"

namespace sparse_optax {
namespace {

template <typename Visit>
void ForRanges(const Workers& workers, int64_t count, int64_t per_task, Visit visit) {
  ParallelFor(workers, CeilDiv(count, per_task), [&](int64_t task) {
    visit(task * per_task, std::min(count, (task + 1) * per_task));
  });
}

// Calls `visit(position)` for every id, and prefetches the table's rows ahead of it.
template <typename Visit>
void ForRows(const Workers& workers, const char* table, int64_t row_bytes, const Ids& ids,
             Visit visit) {
  if (row_bytes == 0) return;
  const int64_t distance = PrefetchDistance(row_bytes);
  ForRanges(workers, ids.count, IdsPerTask(row_bytes), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin - distance; i < end; ++i) {
      const int64_t ahead = i + distance;
      if (ahead < end && IsListed(ids, ahead)) PrefetchRow(table, ids.data[ahead], row_bytes);
      if (i >= begin) visit(i);
    }
  });
}

}  // namespace

std::vector<const KernelSet*> SupportedKernels() {
  std::vector<const KernelSet*> sets = {&kBaselineKernels};
#if defined(HAS_X86_KERNELS)
  // Every CPU with AVX2 has F16C.
  if (__builtin_cpu_supports("avx2")) sets.push_back(&kAvx2Kernels);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
    sets.push_back(&kAvx512Kernels);
  }
#endif
  return sets;
}

void GatherRows(const Workers& workers, const char* table, int64_t row_bytes, const Ids& ids,
                char* rows) {
  ForRows(workers, table, row_bytes, ids, [&](int64_t i) {
    if (IsListed(ids, i)) {
      std::memcpy(rows + i * row_bytes, table + ids.data[i] * row_bytes, row_bytes);
    } else {
      std::memset(rows + i * row_bytes, 0, row_bytes);
    }
  });
}

void ScatterRows(const Workers& workers, char* table, int64_t row_bytes, const Ids& ids,
                 const char* rows) {
  ForRows(workers, table, row_bytes, ids, [&](int64_t i) {
    if (!IsListed(ids, i)) return;
    std::memcpy(table + ids.data[i] * row_bytes, rows + i * row_bytes, row_bytes);
  });
}

void PoolRows(const Workers& workers, const KernelSet& kernels, const Pooling& pooling,
              int64_t num_bags) {
  const int64_t mean_size = pooling.ids.count / std::max<int64_t>(num_bags, 1);
  const int64_t per_task =
      CeilDiv(IdsPerTask(pooling.table.row_bytes), std::max<int64_t>(mean_size, 1));
  ForRanges(workers, num_bags, per_task,
            [&](int64_t begin, int64_t end) { kernels.pool(pooling, begin, end); });
}

}  // namespace sparse_optax
