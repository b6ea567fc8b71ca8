// Whole operations, cut into tasks. Any id is safe here: one outside the table
// is padding. Results do not depend on the number of workers.
#pragma once

#include <vector>

#include "kernels.h"
#include "parallel.h"
#include "program.h"

namespace sparse_optax {

template <typename T>
const T* begin(Span<T> span) {
  return span.data;
}
template <typename T>
const T* end(Span<T> span) {
  return span.data + span.count;
}

// The kernel sets that this CPU can run, the fastest last.
std::vector<const KernelSet*> SupportedKernels();

// For `Step::inverse_length`. A product with it is much quicker than a division.
inline uint64_t InverseOf(uint64_t length) { return ~uint64_t{0} / length + 1; }

// Chooses the size of the blocks of `program`, which uses this many registers in all.
// `program.row_of_element` then points into the result, which the caller must keep alive.
std::vector<int32_t> LayOut(Program& program, int64_t num_registers, int64_t width);

// Sums repeats and applies `rule` once to each listed row. With `step.updates`,
// each id's first position gets its update; `updated_ids` marks the rest as -1.
void RunStep(const Workers& workers, const KernelSet& kernels, RowLoop rule, const Step& step,
             const Ids& ids, bool unique, int32_t* updated_ids);

void GatherRows(const Workers& workers, const char* table, int64_t row_bytes, const Ids& ids,
                char* rows);

// `ids` must not repeat, or it is unspecified which of their rows is written.
void ScatterRows(const Workers& workers, char* table, int64_t row_bytes, const Ids& ids,
                 const char* rows);

void PoolRows(const Workers& workers, const KernelSet& kernels, const Pooling& pooling,
              int64_t num_bags);

}  // namespace sparse_optax
