// One optimizer step. The ids are split into *parts* by a hash, and one task steps the repeated
// rows of each part. The rows that are listed once follow in the order listed, so that their
// gradients are read as one stream.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <numeric>
#include <thread>

#include "operations.h"
#include "prefetch.h"
#include "reused.h"

namespace sparse_optax {
namespace {

struct Scratch {
  Reused<Listing> listing;
  Reused<uint32_t> rows, positions, finder, sources, counting;
  Reused<float> sums, weights;
};

Scratch& OwnScratch() {
  thread_local Scratch scratch;
  return scratch;
}

// Every part scans all ids, so use only enough parts to fill the threads and to fit in the cache.
int PartCount(const Workers& workers, int64_t num_ids, int64_t num_ranges) {
  const int64_t enough = std::max(workers.count, std::min<int64_t>(num_ids / 16384, 32));
  return static_cast<int>(std::min(num_ranges, enough));
}

class StepTasks {
 public:
  StepTasks(const KernelSet& kernels, const Step& step, int num_parts)
      : kernels_(kernels),
        step_(step),
        gradient_(step.gradient),
        ids_(step.gradient.ids),
        num_parts_(num_parts),
        listing_(OwnScratch().listing.AtLeast(ids_.count)),
        unmarked_parts_(num_parts) {
    std::fill_n(listing_, ids_.count, kOnce);
  }

  void StepRepeated(int part) {
    Scratch& scratch = OwnScratch();
    const auto [firsts, later] = MarkRepeats(part, scratch);
    if (!firsts.count) return;
    const Array sums = Filled(firsts.count, -0.0f, scratch);  // adding any x to -0 gives x
    AddTo(sums, {Counting(firsts.count, scratch), firsts.positions, firsts.count}, scratch);
    AddTo(sums, later, scratch);
    StepSummed(firsts, sums, scratch);
  }

  void StepSingles(int64_t begin, int64_t end) {
    while (unmarked_parts_.load(std::memory_order_acquire)) std::this_thread::yield();
    Scratch& scratch = OwnScratch();
    uint32_t *rows = scratch.rows.AtLeast(end - begin),
             *positions = scratch.positions.AtLeast(end - begin);
    const uint32_t count = kernels_.select_singles(ids_, begin, end, listing_, rows, positions);
    const uint32_t num_given =
        std::lower_bound(positions, positions + count, gradient_.num_given) - positions;
    const Entries given = {rows, positions, num_given};
    const Array& updates = step_.updates;
    Run(step_.rule, given, updates.data, Weights(given, scratch), gradient_.values,
        Sources(given, scratch));
    const Entries idle = {rows + num_given, positions + num_given, count - num_given};
    StepSummed(idle, Filled(idle.count, 0, scratch), scratch);
    for (int64_t i = begin; step_.updated_ids && i < end; ++i) {
      const bool has_update = IsListed(ids_, i) && listing_[i] != kLater;
      step_.updated_ids[i] = has_update ? ids_.data[i] : -1;
      if (!has_update) std::memset(updates.data + i * updates.row_bytes, 0, updates.row_bytes);
    }
  }

 private:
  static const uint32_t* Counting(uint32_t count, Scratch& scratch) {
    uint32_t* numbers = scratch.counting.AtLeast(count);
    std::iota(numbers, numbers + count, 0);
    return numbers;
  }

  // Returns `count` float32 rows that hold `value`.
  Array Filled(uint32_t count, float value, Scratch& scratch) const {
    float* numbers = scratch.sums.Aligned(count * gradient_.width);
    std::fill_n(numbers, count * gradient_.width, value);
    return {reinterpret_cast<char*>(numbers), count, 4 * gradient_.width};
  }

  // Adds the gradient of each of `entries` to its row of `sums`.
  void AddTo(const Array& sums, Entries entries, Scratch& scratch) const {
    if (gradient_.num_given < ids_.count) {
      uint32_t *rows = scratch.rows.AtLeast(entries.count),
               *positions = scratch.positions.AtLeast(entries.count), count = 0;
      for (uint32_t i = 0; i < entries.count; ++i) {
        rows[count] = entries.rows[i];
        positions[count] = entries.positions[i];
        count += entries.positions[i] < gradient_.num_given;
      }
      entries = {rows, positions, count};
    }
    Run(step_.sum, {Sources(entries, scratch), entries.rows, entries.count}, sums.data,
        Weights(entries, scratch));
  }

  // Steps `entries`, whose gradients are the rows of `sums`.
  void StepSummed(Entries entries, const Array& sums, Scratch& scratch) const {
    float* ones = gradient_.weights ? scratch.weights.AtLeast(entries.count) : nullptr;
    if (ones) std::fill_n(ones, entries.count, 1.0f);
    Run(step_.rule, entries, step_.updates.data, ones, sums, Counting(entries.count, scratch),
        true);
  }

  // Returns the row of the gradient's values for each of `entries`.
  const uint32_t* Sources(Entries entries, Scratch& scratch) const {
    const uint32_t *bags = gradient_.bags, count = gradient_.values.count;
    if (!entries.count || (!bags && count == gradient_.num_given)) return entries.positions;
    uint32_t* sources = scratch.sources.AtLeast(entries.count);
    // A product with 2^64 over the length of a bag is much quicker than a division.
    const __uint128_t inverse = bags ? 0 : ~uint64_t{0} / (gradient_.num_given / count) + 1;
    for (uint32_t i = 0; i < entries.count; ++i) {
      const uint32_t position = entries.positions[i];
      sources[i] = bags ? std::min(bags[position], count - 1) : inverse * position >> 64;
    }
    return sources;
  }

  const float* Weights(Entries entries, Scratch& scratch) const {
    const float* all = gradient_.weights;
    if (!all) return nullptr;
    float* weights = scratch.weights.AtLeast(entries.count);
    for (uint32_t i = 0; i < entries.count; ++i) weights[i] = all[entries.positions[i]];
    return weights;
  }

  // Grows the scratch piece by piece, since the number of ids in a part is not known beforehand.
  Entries SelectPart(int part, Scratch& scratch) const {
    constexpr int64_t kPiece = 4096;
    uint32_t *rows = nullptr, *positions = nullptr, count = 0;
    for (int64_t begin = 0; begin < ids_.count; begin += kPiece) {
      rows = scratch.rows.AtLeast(count + kPiece);
      positions = scratch.positions.AtLeast(count + kPiece);
      count += kernels_.select_part(ids_, begin, std::min(begin + kPiece, ids_.count), part,
                                    num_parts_, rows + count, positions + count);
    }
    return {rows, positions, count};
  }

  Repeats MarkRepeats(int part, Scratch& scratch) {
    // Count this part as done even if an allocation throws, or `StepSingles` would wait for ever.
    struct Done {
      std::atomic<int>& left;
      ~Done() { left.fetch_sub(1, std::memory_order_release); }
    } done{unmarked_parts_};
    const Entries entries = SelectPart(part, scratch);
    if (!entries.count) return {};
    const Repeats repeats = kernels_.find_repeats(
        entries, scratch.finder.AtLeast(kFinderWordsPerEntry * entries.count));
    const auto mark = [listing = listing_](Entries own, Listing as) {
      for (uint32_t i = 0; i < own.count; ++i) listing[own.positions[i]] = as;
    };
    mark(repeats.firsts, kFirst);
    mark(repeats.later, kLater);
    return repeats;
  }

  const KernelSet& kernels_;
  const Step& step_;
  const Gradient& gradient_;
  const Ids ids_;
  const int num_parts_;
  Listing* const listing_;
  std::atomic<int> unmarked_parts_;
};

}  // namespace

void RunStep(const Workers& workers, const KernelSet& kernels, const Step& step) {
  const Ids& ids = step.gradient.ids;
  const int64_t per_range = IdsPerTask(4 * step.gradient.width, ids.count);
  const int64_t num_ranges = CeilDiv(ids.count, per_range);
  const int num_parts =
      step.gradient.unique ? 0 : PartCount(workers, ids.count, CeilDiv(num_ranges, 2));
  StepTasks tasks(kernels, step, num_parts);
  ParallelFor(workers, num_parts + num_ranges, [&](int64_t task) {
    if (task < num_parts) return tasks.StepRepeated(static_cast<int>(task));
    const int64_t begin = (task - num_parts) * per_range;
    tasks.StepSingles(begin, std::min(ids.count, begin + per_range));
  });
}

}  // namespace sparse_optax
