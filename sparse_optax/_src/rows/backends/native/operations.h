// Whole operations, cut into tasks. Any id is safe here: one outside the table
// is padding. Results do not depend on the number of workers.
#pragma once

#include <vector>

#include "parallel.h"
#include "routine.h"

namespace sparse_optax {

// The kernel sets that this CPU can run, the fastest last.
std::vector<const KernelSet*> SupportedKernels();

// A sparse gradient. The ids of a bag share a row of `values`.
struct Gradient {
  Ids ids = {};
  bool unique = false;    // whether no id repeats
  int64_t num_given = 0;  // the ids after this many have a gradient of zero, and no values
  Array values = {};
  int64_t width = 0;
  const uint32_t* bags = nullptr;  // each id's bag; if null, all bags have the same length
  const float* weights = nullptr;  // for each id, what its row is multiplied by
};

// One optimizer step on one table.
struct Step {
  Gradient gradient;
  Routine sum;   // adds the weighted rows of its one stored array to its float32 output
  Routine rule;  // runs once for each listed row
  // If these are given, each id's first position gets its update, and the others -1 and zeros.
  int32_t* updated_ids = nullptr;
  Array updates = {};
};

void RunStep(const Workers& workers, const KernelSet& kernels, const Step& step);

// Reading rows through a routine, whose output for each bag of ids goes to one row of `output`.
struct Reading {
  Routine routine;
  Ids ids = {};
  Array output = {};
  bool is_sum = false;  // whether the routine adds to its output; if not, a bag has one id
  const int32_t* offsets = nullptr;  // where each bag starts; if null, all have the same length
  const float* weights = nullptr;
};

void ReadRows(const Workers& workers, const Reading& reading);

void GatherRows(const Workers& workers, const char* table, int64_t row_bytes, const Ids& ids,
                char* rows);

// `ids` must not repeat, or it is unspecified which of their rows is written.
void ScatterRows(const Workers& workers, char* table, int64_t row_bytes, const Ids& ids,
                 const char* rows);

}  // namespace sparse_optax
