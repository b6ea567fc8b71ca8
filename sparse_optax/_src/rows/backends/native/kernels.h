// What the vector kernels take. `kernels.cc` is compiled once per instruction
// set, so this header holds plain data only: an inline function here could be
// linked in its AVX form and then run on a CPU without AVX.
#pragma once

#include <cstdint>

namespace sparse_optax {

enum class Type { kFloat32, kBfloat16, kFloat16 };

// The rounding keys that round to nearest. Only `kPlain` overflows to infinity.
constexpr uint32_t kPlain = 0, kNearest = 1;

// A row-major array. `data` is null for one that is absent.
struct Array {
  char* data = nullptr;
  Type type = Type::kFloat32;
  int64_t row_bytes = 0;
  uint32_t key = kPlain;  // how to round, as in `rows/rounding.py`
};

constexpr int kMaxSlots = 2;
constexpr int kMaxHyper = 8;

struct Program;

// One optimizer step on one table. If `program` is set, it runs in place of a kernel of `rules.h`,
// and the fields after it are unused: the program has its own arrays and numbers.
struct Step {
  int64_t width = 0;
  Array values;
  // The ids of a bag share a row of `values`. Without `bags`, all bags have the same length.
  uint64_t inverse_length = 0;  // 2^64 over that length, rounded up; wraps to 0 for length 1
  const uint32_t* bags = nullptr;
  uint32_t last_value_row = 0;
  const float* weights = nullptr;  // for each id, what its row is multiplied by
  float* updates = nullptr;        // one row per id, if they are wanted
  int64_t update_width = 0;
  const Program* program = nullptr;
  Array table;
  Array slots[kMaxSlots];
  float hyper[kMaxHyper] = {};
  float scale = 1;  // multiplies the gradient, once repeats are summed
  bool write_table = false;
  bool stochastic = false;
};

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

// Steps distinct rows, each in range. `sums` has a gradient for each, or is null if
// they are to be read from `step.values`. `scratch` has room for a row, or for the
// registers of the program.
using RowLoop = void (*)(const Step& step, Entries rows, const float* sums, float* scratch);

struct Kernel {
  const char* name;
  int num_hyper;
  int num_slots;
  bool last_slot_is_per_row;
  RowLoop run;
};

// Sums of table rows. A bag has `bag_size` ids, unless there are `offsets`.
struct Pooling {
  Array table;
  int64_t width = 0;
  Ids ids = {};
  int64_t bag_size = 0;
  float* sums = nullptr;
  Span<int32_t> offsets = {};  // where each bag starts; the last runs to the end
  const float* weights = nullptr;
};

struct KernelSet {
  const char* instruction_set;
  const Kernel* all;
  int count;
  RowLoop run_program;
  // Gives a row of `sums` for each of `repeats.firsts`, added in the order listed.
  void (*sum_repeats)(const Step& step, const Repeats& repeats, float* sums);
  void (*pool)(const Pooling& pooling, int64_t first_bag, int64_t end_bag);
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
