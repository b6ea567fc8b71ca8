// Finding repeated ids. The ids are split into parts such that equal ids meet.
// Each part is a task: it picks its ids out, and hashes them in its own cache.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels.h"

namespace sparse_optax {

struct Ids {
  const int32_t* data;
  int64_t count;
  int64_t num_rows;

  bool IsListed(int64_t position) const {
    return static_cast<uint64_t>(data[position]) < static_cast<uint64_t>(num_rows);
  }
};

template <typename T>
const T* begin(Span<T> span) {
  return span.data;
}
template <typename T>
const T* end(Span<T> span) {
  return span.data + span.count;
}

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

// The part that each id belongs to.
class Parts {
 public:
  static constexpr int kMaxCount = 127;

  void Assign(const Ids& ids, int count);

  // The ids of `part`, in the order listed. Padding belongs to no part.
  Span<Entry> Select(int part, Reused<Entry>& scratch) const;

 private:
  Ids ids_ = {};
  std::vector<uint8_t> part_of_;
};

class RepeatFinder {
 public:
  // The result is valid until the next call.
  Repeats Find(Span<Entry> entries);

 private:
  Reused<uint32_t> numbers_;
  Reused<Entry> firsts_, later_;
};

}  // namespace sparse_optax
