// Calling generated code. `rows/compiler/batch.py` reads `Batch` and `Array` by their layout.
#pragma once

#include <cstdint>

#include "lists.h"

namespace sparse_optax {

// A row-major array.
struct Array {
  char* data = nullptr;
  int64_t count = 0;  // of rows
  int64_t row_bytes = 0;
};

// The entries that one call works on, of which there is at least one.
struct Batch {
  int64_t count;
  const uint32_t* rows;     // each entry's row of the stored arrays
  const uint32_t* sources;  // its row of `gradient`
  const uint32_t* targets;  // its row of `output`
  const float* weights;
  const char* gradient;
  int64_t is_summed;  // whether `gradient` holds float32 sums, whatever the routine's dtype for it
  char* output;
  const Array* stored;
  const Array* shared;  // vectors that all rows read
  const uint32_t* scalars;
  char* scratch;
};

using Code = void (*)(const Batch*);

// Generated code, and the operands that are the same for all of its batches.
struct Routine {
  Code code = nullptr;
  int64_t scratch_bytes = 0;
  int64_t entries_ahead = 0;  // how far the code prefetches
  Span<Array> stored = {};
  const Array* shared = nullptr;
  const uint32_t* scalars = nullptr;
};

// Runs `routine` on `entries`, whose positions are their rows of `output`. The lists `sources` and
// `weights` are as long as `entries`, or null if the routine does not read them.
void Run(const Routine& routine, Entries entries, char* output, const float* weights,
         const Array& gradient = {}, const uint32_t* sources = nullptr, bool is_summed = false);

}  // namespace sparse_optax
