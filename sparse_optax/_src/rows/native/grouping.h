// Finding repeated ids. Ids are dealt into buckets such that equal ids meet;
// each bucket is then a task of its own, small enough to group in the L1 cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels.h"

namespace sparse_optax {

struct Ids {
  const int32_t* data;
  int64_t count;
  int64_t num_rows;

  bool IsListed(int64_t position) const {
    return data[position] >= 0 && data[position] < num_rows;
  }
};

struct Entry {
  int32_t id;
  uint32_t position;
};

// The listed ids by bucket, in their original order within each.
class Buckets {
 public:
  // Makes at least `min_count` buckets.
  void Deal(const Ids& ids, int64_t min_count);

  int64_t count() const { return static_cast<int64_t>(ends_.size()) - 1; }
  const Entry* begin(int64_t i) const { return entries_.data() + (i ? ends_[i - 1] : 0); }
  const Entry* end(int64_t i) const { return entries_.data() + ends_[i]; }

 private:
  std::vector<Entry> entries_;
  std::vector<uint32_t> ends_;  // the last bucket holds the padding
};

// The `Groups` it returns are valid until its next call.
class Grouper {
 public:
  Groups Group(const Entry* begin, const Entry* end);
  // For ids that are known not to repeat.
  Groups OneEach(const Ids& ids, int64_t begin, int64_t end);

 private:
  struct Seen {
    int32_t id;
    uint32_t group;
  };

  void Reserve(size_t entries);

  std::vector<Seen> seen_;
  std::vector<int32_t> rows_;
  std::vector<uint32_t> starts_, positions_, group_of_;
};

}  // namespace sparse_optax
