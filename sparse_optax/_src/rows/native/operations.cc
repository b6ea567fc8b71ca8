#include "operations.h"

#include <algorithm>
#include <cstring>

#include "prefetch.h"

namespace sparse_optax {
namespace {

// Enough ids to hide the start of a task, few enough to share out evenly.
int64_t IdsPerTask(int64_t bytes_per_id) {
  return std::clamp<int64_t>((256 << 10) / (bytes_per_id + 1), 16, 1024);
}

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <typename Visit>
void ForRanges(const Workers& workers, int64_t count, int64_t per_task, Visit visit) {
  ParallelFor(workers, CeilDiv(count, per_task), [&](int64_t task) {
    visit(task * per_task, std::min(count, (task + 1) * per_task));
  });
}

// Calls `visit(position)` for every id, with the table's rows on their way.
template <typename Visit>
void ForRows(const Workers& workers, const char* table, int64_t row_bytes, const Ids& ids,
             Visit visit) {
  if (row_bytes == 0) return;
  const int64_t distance = PrefetchDistance(row_bytes);
  ForRanges(workers, ids.count, IdsPerTask(row_bytes), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin - distance; i < end; ++i) {
      const int64_t ahead = i + distance;
      if (ahead < end && ids.IsListed(ahead)) PrefetchRow(table, ids.data[ahead], row_bytes);
      if (i >= begin) visit(i);
    }
  });
}

// Each thread keeps its scratch, which grows with the ids and never with a table.
struct Scratch {
  Buckets buckets;
  Grouper grouper;
  std::vector<float> row;
};

Scratch& OwnScratch() {
  thread_local Scratch scratch;
  return scratch;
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

void RunStep(const Workers& workers, const Rule& rule, const Step& step, const Ids& ids,
             bool unique, int32_t* updated_ids) {
  const auto run = [&](const Groups& groups, std::vector<float>& row) {
    row.resize(step.width);
    rule.run(step, groups, row.data());
  };
  const auto make_padding = [&](int64_t position) {
    updated_ids[position] = -1;
    std::fill_n(step.updates + position * step.width, step.width, 0.0f);
  };
  if (updated_ids) std::copy_n(ids.data, ids.count, updated_ids);
  const int64_t per_task = IdsPerTask(4 * step.width);

  if (unique) {
    return ForRanges(workers, ids.count, per_task, [&](int64_t begin, int64_t end) {
      Scratch& scratch = OwnScratch();
      run(scratch.grouper.OneEach(ids, begin, end), scratch.row);
      for (int64_t i = begin; updated_ids && i < end; ++i) {
        if (!ids.IsListed(i)) make_padding(i);
      }
    });
  }

  Buckets& buckets = OwnScratch().buckets;
  buckets.Deal(ids, CeilDiv(ids.count, per_task));
  ParallelFor(workers, buckets.count(), [&](int64_t bucket) {
    Scratch& scratch = OwnScratch();
    const Groups groups = scratch.grouper.Group(buckets.begin(bucket), buckets.end(bucket));
    run(groups, scratch.row);
    for (uint32_t group = 0; updated_ids && group < groups.count; ++group) {
      for (uint32_t i = groups.starts[group] + 1; i < groups.starts[group + 1]; ++i) {
        make_padding(groups.positions[i]);
      }
    }
  });
  const int64_t padding = buckets.count();
  for (const Entry* e = buckets.begin(padding); updated_ids && e < buckets.end(padding); ++e) {
    make_padding(e->position);
  }
}

void GatherRows(const Workers& workers, const char* table, int64_t row_bytes, const Ids& ids,
                char* rows) {
  ForRows(workers, table, row_bytes, ids, [&](int64_t i) {
    if (ids.IsListed(i)) {
      std::memcpy(rows + i * row_bytes, table + ids.data[i] * row_bytes, row_bytes);
    } else {
      std::memset(rows + i * row_bytes, 0, row_bytes);
    }
  });
}

void ScatterRows(const Workers& workers, char* table, int64_t row_bytes, const Ids& ids,
                 const char* rows) {
  ForRows(workers, table, row_bytes, ids, [&](int64_t i) {
    if (!ids.IsListed(i)) return;
    std::memcpy(table + ids.data[i] * row_bytes, rows + i * row_bytes, row_bytes);
  });
}

void PoolRows(const Workers& workers, const KernelSet& kernels, const Pooling& pooling,
              int64_t num_bags) {
  const int64_t per_task =
      CeilDiv(IdsPerTask(pooling.table.row_bytes), std::max<int64_t>(pooling.bag_size, 1));
  ForRanges(workers, num_bags, per_task,
            [&](int64_t begin, int64_t end) { kernels.pool(pooling, begin, end); });
}

}  // namespace sparse_optax
