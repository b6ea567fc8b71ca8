// Random operations on exactly sized arrays, for the sanitizers to watch. Each must
// give the same bytes on one thread and on several, and with every instruction set.
// Plain loops stand in for generated code, which `tests/rows/test_compiler.py` checks.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "code_cache.h"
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
  // Small multiples of 1/8, whose sums are exact in any order.
  Matrix(int64_t rows, int64_t width) : rows(rows), width(width), numbers(rows * width) {
    for (float& x : numbers) x = OneOf({0.0f, 0.125f, 0.5f, 1.0f});
  }

  Array AsArray() { return {reinterpret_cast<char*>(numbers.data()), rows, 4 * width}; }

  void AddRow(int64_t row, const Matrix& other, int64_t other_row, float weight) {
    for (int64_t i = 0; i < width; ++i) {
      numbers[row * width + i] += weight * other.numbers[other_row * width + i];
    }
  }

  void Fill(float value) { std::fill(numbers.begin(), numbers.end(), value); }

  int64_t rows, width;
  std::vector<float> numbers;
};

// Calls `visit(stored, gradient, output, weight)` with the elements of each entry of `batch`.
template <typename Visit>
void ForElements(const Batch& batch, Visit visit) {
  const int64_t width = batch.stored[0].row_bytes / 4;
  for (int64_t i = 0; i < batch.count; ++i) {
    const auto at = [&](const char* data, const uint32_t* rows, int64_t column) {
      return data ? reinterpret_cast<float*>(const_cast<char*>(data)) + rows[i] * width + column
                  : nullptr;
    };
    for (int64_t column = 0; column < width; ++column) {
      batch.scratch[column] = 1;
      visit(at(batch.stored[0].data, batch.rows, column), at(batch.gradient, batch.sources, column),
            at(batch.output, batch.targets, column), batch.scalars[0] ? batch.weights[i] : 1.0f);
    }
  }
}

void Accumulate(const Batch* batch) {
  ForElements(*batch, [](float* row, float*, float* sum, float weight) { *sum += weight * *row; });
}

void Copy(const Batch* batch) {
  ForElements(*batch, [](float* row, float*, float* output, float) { *output = *row; });
}

// The doubling shows whether a row was stepped exactly once.
void DoubleAndAdd(const Batch* batch) {
  ForElements(*batch, [](float* row, float* gradient, float* update, float weight) {
    *row = 2 * *row + weight * *gradient;
    if (update) *update = weight * *gradient;
  });
}

struct Trial {
  int64_t num_rows = OneOf({0, 1, 7, 300, 5000});
  int64_t width = OneOf({1, 3, 8, 13, 16, 29, 64});
  int64_t bag_size = OneOf({1, 1, 3});
  int64_t num_bags = OneOf({0, 1, 65, 700, 2500});
  int64_t num_idle = OneOf({0, 0, 1, 600});
  int64_t num_given = num_bags * bag_size;
  bool unique = Below(4) == 0;
  std::vector<int32_t> list = std::vector<int32_t>(num_given + num_idle);
  // Either may be empty. The bags may lie outside the values.
  std::vector<uint32_t> bags = std::vector<uint32_t>(Below(3) ? 0 : num_given);
  std::vector<float> weights = std::vector<float>(Below(3) ? 0 : num_given);
  uint32_t is_weighted = !weights.empty();

  Trial() {
    const int64_t stride = OneOf({0, 1, 1, 64});
    for (size_t i = 0; i < list.size(); ++i) {
      const int64_t id = unique ? list.size() - i - 1 : Below(num_rows + 2) * stride;
      list[i] = Below(9) ? id : OneOf({-1, INT32_MIN, INT32_MAX, int32_t(num_rows)});
    }
    for (uint32_t& bag : bags) bag = Below(num_bags + 2) - 1;
    for (float& weight : weights) weight = OneOf({0.5f, 1.0f, 2.0f});
  }

  Ids ids(int64_t count) const { return {list.data(), count, num_rows}; }
  float weight(int64_t i) const { return is_weighted ? weights[i] : 1; }
  Routine Running(Code code, const Array& stored) const {
    return {code, width, 5, {&stored, 1}, nullptr, &is_weighted};
  }
};

void StressStep(const Trial& own) {
  const Ids ids = own.ids(own.list.size());
  const bool emits = Below(2);
  const Matrix start(own.num_rows, own.width);
  Matrix values(own.num_bags, own.width), table = start, updates(ids.count, own.width);
  std::vector<int32_t> updated_ids(ids.count, -1), firsts(own.num_rows, -1);
  updates.Fill(0);
  for (int64_t i = 0; i < ids.count; ++i) {
    if (!IsListed(ids, i)) continue;
    const int32_t row = ids.data[i];
    if (firsts[row] < 0) firsts[row] = i, updated_ids[i] = row, table.AddRow(row, start, row, 1);
    if (i >= own.num_given) continue;
    const int64_t bag =
        own.bags.empty() ? i / own.bag_size : std::min<int64_t>(own.bags[i], own.num_bags - 1);
    table.AddRow(row, values, bag, own.weight(i));
    updates.AddRow(firsts[row], values, bag, own.weight(i));
  }

  for (const KernelSet* kernels : SupportedKernels()) {
    Matrix found = start, found_updates = updates;
    found_updates.Fill(NAN);
    std::vector<int32_t> found_ids(ids.count, -2);
    const Array stored = found.AsArray(), gradient = values.AsArray();
    Step step = {
        {ids, own.unique, own.num_given, gradient, own.width, own.bags.data(), own.weights.data()},
        own.Running(Accumulate, gradient),
        own.Running(DoubleAndAdd, stored)};
    if (emits) step.updated_ids = found_ids.data(), step.updates = found_updates.AsArray();
    RunStep(Threads().Some(OneOf({1, 2, 3, 8})), *kernels, step);
    Expect(found.numbers == table.numbers, "one step for each listed row");
    Expect(!emits || (found_ids == updated_ids && found_updates.numbers == updates.numbers),
           "an update at the first position of each id");
  }
}

void StressMoves(const Trial& own) {
  Threads threads;
  const Ids ids = own.ids(own.num_given);
  Matrix table(own.num_rows, own.width), rows(ids.count, own.width), read = rows, expected = rows;
  const Array stored = table.AsArray();
  if (own.unique)
    ScatterRows(threads.Some(3), stored.data, stored.row_bytes, ids, rows.AsArray().data);
  expected.Fill(0);
  for (int64_t i = 0; i < ids.count; ++i) {
    if (IsListed(ids, i))
      expected.AddRow(i, own.unique ? rows : table, own.unique ? i : ids.data[i], 1);
  }
  GatherRows(threads.Some(3), stored.data, stored.row_bytes, ids, rows.AsArray().data);
  ReadRows(threads.Some(3),
           {own.Running(Copy, stored), ids, read.AsArray(), false, nullptr, own.weights.data()});
  Expect(rows.numbers == expected.numbers && read.numbers == expected.numbers,
         "each row in its place");

  std::vector<int32_t> offsets(Below(2) ? own.num_bags : 0);
  for (int32_t& offset : offsets) offset = Below(ids.count + 9) - 4;
  if (own.num_bags > 65) std::sort(offsets.begin(), offsets.end());
  const auto start_of = [&](int64_t bag) {
    if (offsets.empty() || bag == own.num_bags) return bag * own.bag_size;
    return std::clamp<int64_t>(offsets[bag], 0, ids.count);
  };
  Matrix sums(own.num_bags, own.width), found = sums;
  sums.Fill(0);
  for (int64_t bag = 0; bag < own.num_bags; ++bag) {
    for (int64_t i = start_of(bag); i < start_of(bag + 1); ++i) {
      if (IsListed(ids, i)) sums.AddRow(bag, table, ids.data[i], own.weight(i));
    }
  }
  ReadRows(threads.Some(3), {own.Running(Accumulate, stored), ids, found.AsArray(), true,
                             offsets.data(), own.weights.data()});
  Expect(found.numbers == sums.numbers, "the sum of each bag");
}

// Threads use more routines than the loader keeps. A routine's key says which function it is.
void StressCodeCache() {
  static constexpr Code kCodes[] = {Accumulate, Copy, DoubleAndAdd};
  SetLoader([](const char* packed, size_t size) {
    static std::mutex mutex;
    const std::lock_guard<std::mutex> lock(mutex);
    const std::string_view key(packed, size);
    while (DropCode()) continue;
    if (!HasCode(key)) AddCode(key, kCodes[int(packed[0])]);
    return true;
  });
  ParallelFor(Threads().Some(4), 20000, [&](int64_t i) {
    const CodeInUse code(std::string(kKeyLength, i % 3));
    std::this_thread::yield();
    Expect(code.code() == kCodes[i % 3], "code that stays while it is in use");
  });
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
  const uint32_t time_mask = OneOf({0xFFFFu, 0xFFFFFFFu, 0xFFFFFFFFu});
  Vocabulary alone = {std::vector<Slot>(capacity), std::vector<uint32_t>(capacity)}, shared = alone;
  std::vector<uint32_t> free(capacity);
  std::vector<uint8_t> pinned(capacity);
  for (size_t row = 0; row < capacity; ++row) {
    free[row] = capacity - 1 - row;
    pinned[row] = Below(4) == 0;
  }
  const bool is_placed = Below(2);
  Threads threads;
  for (int step = 0; step < 4; ++step) {
    std::vector<Key> keys(OneOf({0, 1, 129, 2500})), evicted(keys.size());
    for (Key& key : keys) key = {uint32_t(Below(capacity)), uint32_t(Below(3)), Below(8) > 0};
    const auto insert = [&](Vocabulary& vocabulary, int64_t num_threads) {
      std::vector<int32_t> rows(keys.size()), fresh = rows, found = rows;
      const int64_t count = keys.size();
      InsertKeys(threads.Some(num_threads), vocabulary.Index(), vocabulary.counters,
                 {keys.data(), count, evicts, time_mask, rows.data(), fresh.data(), evicted.data(),
                  is_placed ? free.data() : nullptr, is_placed ? pinned.data() : nullptr});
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
    const Trial own;
    StressStep(own);
    StressMoves(own);
    StressKeys();
  }
  StressCodeCache();
  StressHugePages();
  for (const KernelSet* kernels : SupportedKernels()) {
    std::printf("%s: %d trials passed\n", kernels->instruction_set, trial);
  }
}
