// One optimizer step. The ids are split into *parts* by a hash, and one task steps the repeated
// rows of each part. The rows that are listed once follow in the order listed, so that their
// gradients are read as one stream.
#include <algorithm>
#include <atomic>
#include <thread>

#include "operations.h"
#include "prefetch.h"

namespace sparse_optax {
namespace {

// Scratch space that keeps its largest size, and its contents as it grows.
template <typename T>
class Reused {
 public:
  T* AtLeast(int64_t size) {
    if (static_cast<int64_t>(items_.size()) < size) items_.resize(size);
    return items_.data();
  }

 private:
  std::vector<T> items_;
};

// Each thread keeps its scratch, which grows with the ids and never with a table.
struct Scratch {
  Reused<Listing> listing;
  Reused<uint32_t> rows, positions, finder;
  Reused<float> sums, registers;
};

Scratch& OwnScratch() {
  thread_local Scratch scratch;
  return scratch;
}

// Every part scans all ids, so use only enough parts to fill the threads and to fit in the cache.
int PartCount(const Workers& workers, int64_t num_ids, int64_t num_ranges) {
  const int64_t enough = std::max(workers.count, std::min<int64_t>(num_ids / 8192, 32));
  return static_cast<int>(std::min(num_ranges, enough));
}

class StepTasks {
 public:
  StepTasks(const KernelSet& kernels, RowLoop rule, const Step& step, const Ids& ids, int num_parts,
            int32_t* updated_ids)
      : kernels_(kernels),
        rule_(rule),
        step_(step),
        ids_(ids),
        updated_ids_(updated_ids),
        num_parts_(num_parts),
        listing_(OwnScratch().listing.AtLeast(ids.count)),
        unmarked_parts_(num_parts) {
    std::fill_n(listing_, ids.count, kOnce);
  }

  void StepRepeated(int part) {
    Scratch& scratch = OwnScratch();
    const Repeats repeats = MarkRepeats(part, scratch);
    if (!repeats.firsts.count) return;
    float* sums = Aligned(scratch.sums, repeats.firsts.count * step_.width);
    kernels_.sum_repeats(step_, repeats, sums);
    rule_(step_, repeats.firsts, sums, Registers(scratch));
  }

  void StepSingles(int64_t begin, int64_t end) {
    while (unmarked_parts_.load(std::memory_order_acquire)) std::this_thread::yield();
    Scratch& scratch = OwnScratch();
    uint32_t *rows = scratch.rows.AtLeast(end - begin),
             *positions = scratch.positions.AtLeast(end - begin);
    const uint32_t count = kernels_.select_singles(ids_, begin, end, listing_, rows, positions);
    rule_(step_, {rows, positions, count}, nullptr, Registers(scratch));
    for (int64_t i = begin; updated_ids_ && i < end; ++i) {
      const bool has_update = IsListed(ids_, i) && listing_[i] != kLater;
      updated_ids_[i] = has_update ? ids_.data[i] : -1;
      if (!has_update)
        std::fill_n(step_.updates + i * step_.update_width, step_.update_width, 0.0f);
    }
  }

 private:
  static float* Aligned(Reused<float>& space, int64_t count) {
    float* start = space.AtLeast(count + kMaxChunk);
    return start + -(reinterpret_cast<uintptr_t>(start) / 4) % kMaxChunk;
  }

  float* Registers(Scratch& scratch) const {
    return Aligned(scratch.registers, step_.program ? step_.program->scratch_floats : step_.width);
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
  const RowLoop rule_;
  const Step& step_;
  const Ids ids_;
  int32_t* const updated_ids_;
  const int num_parts_;
  Listing* const listing_;
  std::atomic<int> unmarked_parts_;
};

}  // namespace

std::vector<int32_t> LayOut(Program& program, int64_t num_registers, int64_t width) {
  // A block is long enough to amortise the dispatch of an instruction, and fits in the L1 cache.
  constexpr int64_t kBlockFloats = 1024;
  width = std::max<int64_t>(width, 1);
  program.block_rows = std::clamp<int64_t>(kBlockFloats / width, 1, 64);
  // One chunk more, for what `kSpread` reads beyond the last row.
  program.long_floats = (CeilDiv(program.block_rows * width, kMaxChunk) + 1) * kMaxChunk;
  program.scratch_floats =
      program.num_short * kMaxChunk + (num_registers - program.num_short) * program.long_floats;
  std::vector<int32_t> rows(program.long_floats, static_cast<int32_t>(program.block_rows));
  for (int32_t i = 0; i < program.block_rows; ++i) std::fill_n(&rows[i * width], width, i);
  program.row_of_element = rows.data();
  return rows;
}

void RunStep(const Workers& workers, const KernelSet& kernels, RowLoop rule, const Step& step,
             const Ids& ids, bool unique, int32_t* updated_ids) {
  // Sixteen instructions take about as long as a fused kernel.
  const int64_t work = step.program ? CeilDiv(step.program->instructions.count, 16) : 1;
  const int64_t per_range = IdsPerTask(4 * step.width * work);
  const int64_t num_ranges = CeilDiv(ids.count, per_range);
  const int num_parts = unique ? 0 : PartCount(workers, ids.count, CeilDiv(num_ranges, 2));
  StepTasks tasks(kernels, rule, step, ids, num_parts, updated_ids);
  ParallelFor(workers, num_parts + num_ranges, [&](int64_t task) {
    if (task < num_parts) return tasks.StepRepeated(static_cast<int>(task));
    const int64_t begin = (task - num_parts) * per_range;
    tasks.StepSingles(begin, std::min(ids.count, begin + per_range));
  });
}

}  // namespace sparse_optax
