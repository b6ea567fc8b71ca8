// What the vector kernels take. `kernels.cc` is compiled once per instruction
// set, so this header holds plain data only: an inline function here could be
// linked in its AVX form and then run on a CPU without AVX.
#pragma once

#include <cstdint>

namespace sparse_optax {

enum class Type { kFloat32, kBfloat16, kFloat16 };

// The keys that do not round stochastically. Only `kPlain` overflows to infinity.
constexpr uint32_t kPlain = 0, kNearest = 1;

// A row-major array. `data` is null for one that is absent.
struct Array {
  char* data = nullptr;
  Type type = Type::kFloat32;
  int64_t row_bytes = 0;
  uint32_t key = kPlain;  // how to round, as in `../rounding.py`
};

constexpr int kMaxSlots = 2;
constexpr int kMaxHyper = 8;

struct Program;

// One optimizer step on one table. A `program` takes the place of a kernel of `rules.h`,
// and has the arrays and numbers that the fields after it would.
struct Step {
  int64_t width = 0;
  Array values;
  uint32_t ids_per_value = 1;  // above 1 for the gradient of a pooled lookup
  float* updates = nullptr;    // one row per id, if they are wanted
  int64_t update_width = 0;
  const Program* program = nullptr;
  Array table;
  Array slots[kMaxSlots];
  float hyper[kMaxHyper] = {};
  bool write_table = false;
  bool stochastic = false;
};

template <typename T>
struct Span {
  const T* data = nullptr;
  uint32_t count = 0;
};

// A row, and a position in the list of ids.
struct Entry {
  uint32_t row;
  uint32_t position;
};

// The rows that are listed more than once.
struct Repeats {
  Span<Entry> firsts;
  Span<Entry> later;  // in the order listed; `row` is an index into `firsts`
};

// Steps distinct rows, each in range. `sums` has a gradient for each, or is null if
// they are to be read from `step.values`. `scratch` has room for a row, or for the
// registers of the program.
using RowLoop = void (*)(const Step& step, Span<Entry> rows, const float* sums, float* scratch);

struct Kernel {
  const char* name;
  int num_hyper;
  int num_slots;
  bool last_slot_is_per_row;
  RowLoop run;
};

// Sums of table rows, `bag_size` ids to a bag.
struct Pooling {
  Array table;
  int64_t num_rows = 0;
  int64_t width = 0;
  const int32_t* ids = nullptr;
  int64_t bag_size = 0;
  float* sums = nullptr;
};

struct KernelSet {
  const char* instruction_set;
  const Kernel* all;
  int count;
  RowLoop run_program;
  // Gives a row of `sums` for each of `repeats.firsts`, added in the order listed.
  void (*sum_repeats)(const Step& step, const Repeats& repeats, float* sums);
  void (*pool)(const Pooling& pooling, int64_t first_bag, int64_t end_bag);
};

extern const KernelSet kBaselineKernels;  // NEON on Arm, SSE2 on x86
extern const KernelSet kAvx2Kernels;
extern const KernelSet kAvx512Kernels;

}  // namespace sparse_optax
