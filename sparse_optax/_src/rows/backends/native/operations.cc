#include "operations.h"

#include <algorithm>
#include <cstring>
#include <utility>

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
  ForRanges(workers, ids.count, IdsPerTask(row_bytes, ids.count), [&](int64_t begin, int64_t end) {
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

void ReadRows(const Workers& workers, const Reading& reading) {
  const Ids& ids = reading.ids;
  const Array& output = reading.output;
  if (!output.count) return;
  const int64_t mean_size = ids.count / output.count;
  const auto start_of = [&](int64_t bag) -> int64_t {
    if (!reading.offsets) return bag * mean_size;
    return bag == output.count ? ids.count
                               : std::clamp<int64_t>(reading.offsets[bag], 0, ids.count);
  };
  int64_t bytes_per_id = 0;
  for (uint32_t i = 0; i < reading.routine.stored.count; ++i) {
    bytes_per_id += reading.routine.stored.data[i].row_bytes;
  }
  const int64_t per_task =
      CeilDiv(IdsPerTask(bytes_per_id, ids.count), std::max<int64_t>(mean_size, 1));
  ForRanges(workers, output.count, per_task, [&](int64_t first_bag, int64_t end_bag) {
    constexpr uint32_t kMostEntries = 1024;
    uint32_t rows[kMostEntries], bags[kMostEntries], count = 0;
    float weights[kMostEntries];
    const auto run = [&] {
      Run(reading.routine, {rows, bags, std::exchange(count, 0)}, output.data, weights);
    };
    for (int64_t bag = first_bag; bag < end_bag; ++bag) {
      if (reading.is_sum || !IsListed(ids, bag)) {
        std::memset(output.data + bag * output.row_bytes, 0, output.row_bytes);
      }
      for (int64_t i = start_of(bag), end = start_of(bag + 1); i < end; ++i) {
        rows[count] = ids.data[i];
        bags[count] = bag;
        if (reading.weights) weights[count] = reading.weights[i];
        count += IsListed(ids, i);
        if (count == kMostEntries) run();
      }
    }
    run();
  });
}

}  // namespace sparse_optax
