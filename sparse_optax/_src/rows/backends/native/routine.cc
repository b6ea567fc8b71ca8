#include "routine.h"

#include <algorithm>

#include "prefetch.h"
#include "reused.h"

namespace sparse_optax {

void Run(const Routine& routine, Entries entries, char* output, const float* weights,
         const Array& gradient, const uint32_t* sources, bool is_summed) {
  if (!entries.count) return;
  for (int64_t i = 0; i < std::min<int64_t>(routine.entries_ahead, entries.count); ++i) {
    if (sources) PrefetchRow(gradient.data, sources[i], gradient.row_bytes);
    for (uint32_t k = 0; k < routine.stored.count; ++k) {
      const Array& array = routine.stored.data[k];
      PrefetchRow(array.data, entries.rows[i], array.row_bytes);
    }
  }
  thread_local Reused<char> scratch;
  const Batch batch = {entries.count,     entries.rows,    sources,
                       entries.positions, weights,         gradient.data,
                       is_summed,         output,          routine.stored.data,
                       routine.shared,    routine.scalars, scratch.Aligned(routine.scratch_bytes)};
  routine.code(&batch);
}

}  // namespace sparse_optax
