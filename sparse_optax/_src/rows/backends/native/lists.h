// Lists of ids, and the kernels that sort them out. `grouping.cc` is compiled once per instruction
// set, so this header holds plain data only: an inline function here could be linked in its AVX
// form and then run on a CPU without AVX.
#pragma once

#include <cstdint>

namespace sparse_optax {

template <typename T>
struct Span {
  const T* data = nullptr;
  uint32_t count = 0;
};

// Any number that is not a row of the table is padding.
struct Ids {
  const int32_t* data;
  int64_t count;
  int64_t num_rows;
};

// Rows, each with its position in the list of ids.
struct Entries {
  const uint32_t* rows;
  const uint32_t* positions;
  uint32_t count;
};

// The rows that are listed more than once.
struct Repeats {
  Entries firsts;
  Entries later;  // each row's repeats, in the order listed; `rows` are indices into `firsts`
};

// Whether the id at a position is listed only once, or is the first or a later one of its repeats.
enum Listing : uint16_t { kOnce, kFirst, kLater };

// The scratch that `find_repeats` needs per entry: six lists, and up to four hash table slots.
constexpr int64_t kFinderWordsPerEntry = 10;

struct KernelSet {
  const char* instruction_set;
  // These two pick ids out of a range of positions, in order, and return how many.
  // The results need room for the whole range. Ids are hashed into parts, so equal ones share one.
  uint32_t (*select_part)(const Ids& ids, int64_t begin, int64_t end, int part, int num_parts,
                          uint32_t* rows, uint32_t* positions);
  uint32_t (*select_singles)(const Ids& ids, int64_t begin, int64_t end, const Listing* listing,
                             uint32_t* rows, uint32_t* positions);
  // The result lies in `scratch`.
  Repeats (*find_repeats)(Entries entries, uint32_t* scratch);
};

extern const KernelSet kBaselineKernels;  // NEON on Arm, SSE2 on x86
extern const KernelSet kAvx2Kernels;
extern const KernelSet kAvx512Kernels;

}  // namespace sparse_optax
