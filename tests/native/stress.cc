// Random operations on exactly sized arrays, for the sanitizers to watch. Each must
// give the same bytes on one thread and on several, and with every instruction set.
// The Python tests hold the results to the rules.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <stdexcept>
#include <thread>
#include <vector>

#include "huge_pages.h"
#include "key_index.h"
#include "operations.h"
#include "prefetch.h"

namespace sparse_optax {
namespace {

using Bytes = std::vector<char>;

std::mt19937 random_bits(0);
int trial = 0;

int64_t Below(int64_t limit) { return random_bits() % limit; }

template <typename T>
T OneOf(std::initializer_list<T> choices) {
  return choices.begin()[Below(choices.size())];
}

void Expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "Trial %d: expected %s.\n", trial, what);
  std::exit(1);
}

class Threads {
 public:
  ~Threads() {
    for (std::thread& thread : threads_) thread.join();
  }
  Workers Some(int64_t count) {
    return {count, [this](std::function<void()> work) { threads_.emplace_back(work); }};
  }

 private:
  std::vector<std::thread> threads_;
};

struct Matrix {
  // Small multiples of 1/8, whose sums of squares are exact in any order.
  Matrix(int64_t rows, int64_t width, Type type)
      : type(type), row_bytes(width * (type == Type::kFloat32 ? 4 : 2)), bytes(rows * row_bytes) {
    constexpr float kFloats[] = {0, 0.125f, 0.5f, 1};
    constexpr uint16_t kBfloat16[] = {0, 0x3e00, 0x3f00, 0x3f80};
    constexpr uint16_t kFloat16[] = {0, 0x3000, 0x3800, 0x3c00};
    for (int64_t i = 0; i < rows * width; ++i) {
      if (type == Type::kFloat32) {
        std::memcpy(&bytes[4 * i], kFloats + Below(4), 4);
      } else {
        std::memcpy(&bytes[2 * i], (type == Type::kFloat16 ? kFloat16 : kBfloat16) + Below(4), 2);
      }
    }
  }

  Array AsArray() { return {bytes.data(), type, row_bytes, 7}; }

  bool HasRowOf(const Matrix& other, int64_t row, int64_t other_row) const {
    return std::equal(bytes.begin() + row * row_bytes, bytes.begin() + (row + 1) * row_bytes,
                      other.bytes.begin() + other_row * row_bytes);
  }

  Type type;
  int64_t row_bytes;
  Bytes bytes;
};

Type AnyType() { return OneOf({Type::kFloat32, Type::kBfloat16, Type::kFloat16}); }

struct Batch {
  int64_t num_rows = OneOf({0, 1, 7, 300, 5000});
  int64_t width = OneOf({0, 1, 3, 8, 13, 16, 16, 29, 64});
  int64_t bag_size = OneOf({1, 1, 3});
  int64_t num_bags = OneOf({0, 1, 65, 700, 2500});
  bool unique = Below(4) == 0;
  std::vector<int32_t> list = std::vector<int32_t>(num_bags * bag_size);
  // Either may be empty. The bags may lie outside the values.
  std::vector<uint32_t> bags = std::vector<uint32_t>(Below(3) ? 0 : list.size());
  std::vector<float> weights = std::vector<float>(Below(3) ? 0 : list.size());

  Batch() {
    const int64_t stride = OneOf({0, 1, 1, 64});
    for (size_t i = 0; i < list.size(); ++i) {
      const int64_t id = unique ? list.size() - i - 1 : Below(num_rows + 2) * stride;
      list[i] = Below(9) ? id : OneOf({-1, INT32_MIN, INT32_MAX, int32_t(num_rows)});
    }
    for (uint32_t& bag : bags) bag = Below(num_bags + 2) - 1;
    for (float& weight : weights) weight = OneOf({0.5f, 1.0f, 2.0f});
  }

  Ids ids() const { return {list.data(), static_cast<int64_t>(list.size()), num_rows}; }

  Step StepOn(Matrix& values) const {
    Step step;
    step.width = width;
    step.values = values.AsArray();
    step.inverse_length = InverseOf(bag_size);
    step.bags = bags.data();
    step.last_value_row = num_bags - 1;
    step.weights = weights.data();
    return step;
  }
};

struct Outcome {
  std::vector<Matrix> arrays;  // the table, then the slots
  std::vector<int32_t> updated_ids;
  std::vector<float> updates;
};

void ExpectSame(const Outcome& a, const Outcome& b, const char* what) {
  for (size_t i = 0; i < a.arrays.size(); ++i) Expect(a.arrays[i].bytes == b.arrays[i].bytes, what);
  const auto bytes = [](const std::vector<float>& x) {
    const char* start = reinterpret_cast<const char*>(x.data());
    return Bytes(start, start + 4 * x.size());
  };
  Expect(a.updated_ids == b.updated_ids && bytes(a.updates) == bytes(b.updates), what);
}

void ExpectOnlyListedRows(const Batch& batch, const Outcome& before, const Outcome& after) {
  std::vector<bool> is_seen(batch.num_rows);
  for (size_t i = 0; i < batch.list.size(); ++i) {
    const bool is_first = IsListed(batch.ids(), i) && !is_seen[batch.list[i]];
    if (is_first) is_seen[batch.list[i]] = true;
    Expect(after.updated_ids.empty() || after.updated_ids[i] == (is_first ? batch.list[i] : -1),
           "an update at the first position of each id");
  }
  for (int64_t row = 0; row < batch.num_rows; ++row) {
    for (size_t i = 0; i < after.arrays.size() && !is_seen[row]; ++i) {
      Expect(after.arrays[i].HasRowOf(before.arrays[i], row, row), "other rows unchanged");
    }
  }
}

void StressStep(const Batch& batch) {
  const std::vector<const KernelSet*> sets = SupportedKernels();
  const int kernel_index = Below(sets[0]->count);
  const Kernel& kernel = sets[0]->all[kernel_index];
  const Type type = AnyType();
  Matrix values(batch.num_bags, batch.width, Below(2) ? type : AnyType());
  Outcome start;
  for (int i = 0; i <= kernel.num_slots; ++i) {
    const bool is_per_row = kernel.last_slot_is_per_row && i == kernel.num_slots;
    start.arrays.emplace_back(batch.num_rows, is_per_row ? 1 : batch.width,
                              Below(4) ? type : AnyType());
  }
  if (Below(2)) {
    start.updated_ids.assign(batch.list.size(), -2);
    start.updates.assign(batch.list.size() * batch.width, NAN);
  }

  Step step = batch.StepOn(values);
  step.update_width = batch.width;
  step.scale = OneOf({0.5f, 1.0f});
  step.write_table = Below(4);
  step.stochastic = Below(4);
  const uint32_t table_key = step.stochastic ? 7 : OneOf({kPlain, kNearest});
  std::fill_n(step.hyper, kMaxHyper, 0.5f);
  const auto run = [&](const KernelSet& kernels, int64_t num_threads) {
    Outcome end = start;
    step.table = end.arrays[0].AsArray();
    step.table.key = table_key;
    for (int i = 0; i < kernel.num_slots; ++i) step.slots[i] = end.arrays[1 + i].AsArray();
    step.updates = end.updates.data();
    RunStep(Threads().Some(num_threads), kernels, kernels.all[kernel_index].run, step, batch.ids(),
            batch.unique, end.updated_ids.data());
    return end;
  };

  const Outcome baseline = run(*sets[0], 1);
  ExpectOnlyListedRows(batch, start, baseline);
  for (float update : baseline.updates) Expect(!std::isnan(update), "every update written");
  for (const KernelSet* kernels : sets) {
    const Outcome alone = run(*kernels, 1);
    ExpectSame(run(*kernels, OneOf({2, 3, 8})), alone, "the same step on any number of threads");
    // A row's mean is summed in an order that depends on the vector width.
    const bool sums_exactly = batch.list.size() < 200 || batch.unique;
    if (!kernel.last_slot_is_per_row || sums_exactly) {
      ExpectSame(alone, baseline, "the same step with every instruction set");
    }
  }
}

// Registers 0 and 1 are scalars, 2 is short, 3 to 5 hold elements, and 6 and 7 rows.
std::vector<Instruction> RandomCode(bool emits, bool emits_elements) {
  std::vector<Instruction> code = {{Op::kLoadValues, 1, 3, 0, 0, 0, 0},
                                   {Op::kLoad, 1, 4, 0, 0, 0, 0},
                                   {Op::kLoad, 0, 6, 0, 1, 0, 0},
                                   {Op::kTake, 0, 7, 6, 0, 0, 0},
                                   {Op::kSpread, 1, 5, 7, 0, 0, 0}};
  for (int64_t left = Below(12); left; --left) {
    const int32_t is_wide = Below(3) > 0;
    const auto own = [&] { return is_wide ? OneOf({3, 4, 5}) : OneOf({6, 7}); };
    const auto any = [&] { return Below(4) ? own() : OneOf({0, 1}); };
    const auto between = [](Op first, Op last) {
      return static_cast<Op>(int(first) + Below(int(last) - int(first) + 1));
    };
    if (Below(4) == 0)
      code.push_back({between(Op::kPow, Op::kCeil), is_wide, own(), any(), any(), 0, 0});
    code.push_back(
        {between(Op::kAdd, Op::kRoundToFloat16), is_wide, 2, any(), any(), any(), any()});
    code.push_back(
        {between(Op::kAdd, Op::kRoundToFloat16), is_wide, own(), kLastResult, 2, any(), any()});
  }
  code.push_back({Op::kSum, 0, 7, 3, 0, 0, 0});
  if (emits) code.push_back({Op::kEmit, emits_elements, 3, emits_elements ? 5 : 7, 0, 0, 0});
  code.push_back({Op::kStore, 1, 3, 4, 0, 0, 0});
  code.push_back({Op::kStore, 0, 3, 6, 1, 0, 0});
  return code;
}

void StressProgram(const Batch& batch) {
  const bool emits = Below(2), emits_elements = Below(2);
  const std::vector<Instruction> code = RandomCode(emits, emits_elements);
  const std::vector<float> scalars = {0.5f, 3}, vector(1 + Below(5), 0.25f);
  const Span<float> shared = {vector.data(), uint32_t(vector.size())};
  Matrix values(batch.num_bags, batch.width, AnyType());
  Step step = batch.StepOn(values);
  step.update_width = emits_elements ? batch.width : 1;
  Outcome start;
  start.arrays = {Matrix(batch.num_rows, batch.width, AnyType()),
                  Matrix(batch.num_rows, 1, AnyType())};
  start.updated_ids.assign(emits * batch.list.size(), -2);
  start.updates.resize(start.updated_ids.size() * step.update_width);

  const auto run = [&](const KernelSet& kernels, int64_t num_threads) {
    Outcome end = start;
    const Array arrays[] = {end.arrays[0].AsArray(), end.arrays[1].AsArray()};
    Program program = {
        {code.data(), uint32_t(code.size())}, {arrays, 2}, {&shared, 1}, {scalars.data(), 2}, 3};
    const std::vector<int32_t> layout = LayOut(program, 8, batch.width);
    step.program = &program;
    step.updates = end.updates.data();
    RunStep(Threads().Some(num_threads), kernels, kernels.run_program, step, batch.ids(),
            batch.unique, end.updated_ids.data());
    return end;
  };
  for (const KernelSet* kernels : SupportedKernels()) {
    const Outcome alone = run(*kernels, 1);
    ExpectOnlyListedRows(batch, start, alone);
    ExpectSame(run(*kernels, OneOf({2, 3, 8})), alone, "the same program on any number of threads");
  }
}

void StressMoves(const Batch& batch) {
  Threads threads;
  const Ids ids = batch.ids();
  Matrix table(batch.num_rows, batch.width, AnyType()), rows(ids.count, batch.width, table.type);
  if (batch.unique) {
    ScatterRows(threads.Some(3), table.bytes.data(), table.row_bytes, ids, rows.bytes.data());
  } else {
    GatherRows(threads.Some(3), table.bytes.data(), table.row_bytes, ids, rows.bytes.data());
  }
  for (int64_t i = 0; i < ids.count; ++i) {
    Expect(!IsListed(ids, i) || rows.HasRowOf(table, i, ids.data[i]), "each row in its place");
  }

  std::vector<int32_t> offsets(Below(2) ? batch.num_bags : 0);
  for (int32_t& offset : offsets) offset = Below(ids.count + 9) - 4;
  if (batch.num_bags > 65) std::sort(offsets.begin(), offsets.end());
  const auto pool = [&](const KernelSet& kernels, int64_t num_threads) {
    std::vector<float> sums(batch.num_bags * batch.width, NAN);
    PoolRows(threads.Some(num_threads), kernels,
             {table.AsArray(),
              batch.width,
              ids,
              batch.bag_size,
              sums.data(),
              {offsets.data(), uint32_t(offsets.size())},
              batch.weights.data()},
             batch.num_bags);
    return sums;
  };
  const std::vector<float> baseline = pool(kBaselineKernels, 1);
  for (const KernelSet* kernels : SupportedKernels()) {
    Expect(pool(*kernels, 3) == baseline, "the same bags");
  }
}

void StressKeys() {
  struct Vocabulary {
    std::vector<Slot> slots;
    std::vector<uint32_t> heads;
    Counters counters = {};
    KeyIndex Index() { return {slots.data(), heads.data(), uint32_t(slots.size())}; }
  };
  const size_t capacity = OneOf({1, 15, 17, 300, 4000});
  const bool evicts = Below(4);
  const uint32_t time_mask = OneOf({0xFFFFu, 0xFFFFFFFFu});
  Vocabulary alone = {std::vector<Slot>(capacity), std::vector<uint32_t>(capacity)}, shared = alone;
  Threads threads;
  for (int step = 0; step < 4; ++step) {
    std::vector<Key> keys(OneOf({0, 1, 129, 2500})), evicted(keys.size());
    for (Key& key : keys) key = {uint32_t(Below(capacity)), uint32_t(Below(3)), Below(8) > 0};
    const auto insert = [&](Vocabulary& vocabulary, int64_t num_threads) {
      std::vector<int32_t> rows(keys.size()), fresh = rows, found = rows;
      const int64_t count = keys.size();
      InsertKeys(
          threads.Some(num_threads), vocabulary.Index(), vocabulary.counters,
          {keys.data(), count, evicts, time_mask, rows.data(), fresh.data(), evicted.data()});
      FindKeys(threads.Some(num_threads), vocabulary.Index(), keys.data(), count, found.data());
      Expect(found == rows, "to find the keys where they were put");
      return std::pair(rows, fresh);
    };
    if (step == 3) {  // it may refuse a damaged vocabulary, but must stay inside it
      alone.heads[Below(capacity)] = alone.slots[Below(capacity)].next = Below(2 * capacity + 1);
      try {
        std::vector<int32_t> rows(keys.size()), fresh = rows;
        InsertKeys(threads.Some(3), alone.Index(), alone.counters,
                   {keys.data(), int64_t(keys.size()), evicts, time_mask, rows.data(), fresh.data(),
                    evicted.data()});
      } catch (const std::invalid_argument&) {
      }
      return;
    }
    Expect(insert(alone, 1) == insert(shared, 3), "the same rows for keys");
  }
}

void StressHugePages() {
  UseHugePages(true);
  Bytes table(9 << 20, 1);
  ParallelFor(Threads().Some(4), 200, [&](int64_t i) {
    KeepInHugePages(table.data() + i % 2, table.size() - 1);
    FillWithHugePages(table.data(), i << 15);
  });
  Expect(table == Bytes(table.size(), 1), "a table unchanged by its move to huge pages");
}

}  // namespace
}  // namespace sparse_optax

int main() {
  using namespace sparse_optax;
  for (; trial < 600; ++trial) {
    const Batch batch;
    StressStep(batch);
    StressProgram(batch);
    StressMoves(batch);
    StressKeys();
  }
  StressHugePages();
  for (const KernelSet* kernels : SupportedKernels()) {
    std::printf("%s: %d trials passed\n", kernels->instruction_set, trial);
  }
}
