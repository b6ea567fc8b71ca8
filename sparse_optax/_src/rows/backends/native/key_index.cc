#include "key_index.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <vector>

namespace sparse_optax {
namespace {

constexpr uint32_t kGroupSize = 16, kFrequent = 4;
constexpr int64_t kKeysPerBlock = 128, kKeysPerTask = 8 * kKeysPerBlock, kLookAhead = 16;

uint32_t Mix(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x7FEB352Du;
  x = (x ^ (x >> 15)) * 0x846CA68Bu;
  return x ^ (x >> 16);
}

template <typename T>
uint32_t Hash(const T& key) {
  return Mix(key.low + Mix(key.high));
}

template <typename A, typename B>
bool IsSame(const A& a, const B& b) {
  return ((a.low ^ b.low) | (a.high ^ b.high)) == 0;
}

template <typename T>
uint32_t& HeadOf(const KeyIndex& index, const T& key) {
  return index.heads[Hash(key) % index.capacity];
}

void RequireWhole(bool holds) {
  if (!holds) throw std::invalid_argument("a vocabulary whose arrays are as `insert` left them");
}

// Calls `visit(i)` for each of `count` items, well after it has prefetched `address(i)`.
template <typename Address, typename Visit>
void Prefetching(int64_t count, Address address, Visit visit) {
  for (int64_t i = -kLookAhead; i < count; ++i) {
    if (i + kLookAhead < count) __builtin_prefetch(address(i + kLookAhead));
    if (i >= 0) visit(i);
  }
}

// Walks the chains of all keys together, a link at a time, so that their cache misses overlap.
// Returns false if a chain is corrupt.
bool FindBlock(const KeyIndex& index, const Key* keys, int64_t count, int32_t* rows) {
  const uint32_t* links[kKeysPerBlock];
  uint32_t open[kKeysPerBlock], at[kKeysPerBlock];
  int64_t num_open = 0;
  for (int64_t i = 0; i < count; ++i) {
    rows[i] = -1;
    __builtin_prefetch(links[num_open] = &HeadOf(index, keys[i]));
    open[num_open] = i;
    num_open += keys[i].is_key != 0;
  }
  for (uint32_t depth = 0; num_open; ++depth) {
    int64_t going_on = 0;
    for (int64_t j = 0; j < num_open; ++j) {
      const uint32_t link = *links[j];
      if (link > index.capacity || depth > index.capacity) return false;
      __builtin_prefetch(index.slots + link - (link != 0));
      open[going_on] = open[j];
      at[going_on] = link - 1;
      going_on += link != 0;
    }
    num_open = 0;
    for (int64_t j = 0; j < going_on; ++j) {
      const Slot& slot = index.slots[at[j]];
      const uint32_t i = open[j];
      const bool is_found = IsSame(slot, keys[i]);
      rows[i] = is_found ? static_cast<int32_t>(at[j]) : -1;
      open[num_open] = i;
      links[num_open] = &slot.next;
      num_open += !is_found;
    }
  }
  return true;
}

class Inserter {
 public:
  Inserter(const KeyIndex& index, Counters& counters, const Insertion& insertion)
      : index_(index), counters_(counters), batch_(insertion) {}

  // `batch_.rows` must already hold the row of each known key, and -1 for the others.
  void Run() {
    ++counters_.clock;
    TouchKnownKeys();
    ListNewKeys();
    TakeFreeRows();
    const size_t num_free = places_.size();
    if (batch_.evicts) TakeStalestRows();
    Unlink(num_free);
    Link();
    for (const Unknown& x : unknown_) {
      if (x.rank < places_.size()) batch_.rows[x.position] = places_[x.rank];
    }
  }

 private:
  struct Unknown {
    uint32_t position, rank;  // `rank` is the index of its key in `new_keys_`
  };
  struct NewKey {
    uint32_t position, count;
  };

  uint32_t Touched(uint32_t score, uint32_t count) const {
    const uint64_t unit = uint64_t{batch_.time_mask} + 1;
    const uint64_t raised = std::min<uint64_t>(score + count * unit, UINT32_MAX);
    return (raised & ~batch_.time_mask) | (counters_.clock & batch_.time_mask);
  }

  uint32_t Staleness(uint32_t score) const {
    const uint32_t age = (counters_.clock - score) & batch_.time_mask;
    if (batch_.time_mask == UINT32_MAX) return age;
    const int time_bits = __builtin_popcount(batch_.time_mask);
    const uint32_t count = std::clamp(score >> time_bits, 1u, kFrequent);
    return (age << (32 - time_bits)) / (count * count);
  }

  void TouchKnownKeys() {
    const int32_t* rows = batch_.rows;
    const auto slot = [&](int64_t i) { return index_.slots + std::max(rows[i], 0); };
    Prefetching(batch_.count, slot, [&](int64_t i) {
      if (rows[i] >= 0) {
        slot(i)->score = Touched(slot(i)->score, 1);
      } else if (batch_.keys[i].is_key) {
        unknown_.push_back({static_cast<uint32_t>(i), 0});
      }
    });
  }

  void ListNewKeys() {
    size_t size = 1;
    while (size < 2 * unknown_.size()) size *= 2;
    std::vector<uint32_t> ranks_plus_one(size);
    for (Unknown& x : unknown_) {
      const Key& key = batch_.keys[x.position];
      size_t at = Hash(key) & (size - 1);
      while (ranks_plus_one[at] && !IsSame(key, KeyOf(ranks_plus_one[at] - 1))) {
        at = (at + 1) & (size - 1);
      }
      if (!ranks_plus_one[at]) {
        new_keys_.push_back({x.position, 0});
        ranks_plus_one[at] = new_keys_.size();
      }
      x.rank = ranks_plus_one[at] - 1;
      ++new_keys_[x.rank].count;
    }
  }

  const Key& KeyOf(size_t rank) const { return batch_.keys[new_keys_[rank].position]; }

  void Take(uint32_t row) {
    index_.slots[row].score = Touched(0, new_keys_[places_.size()].count);
    places_.push_back(row);
  }

  void TakeFreeRows() {
    while (places_.size() < new_keys_.size() && counters_.used < index_.capacity) {
      const uint32_t row = batch_.free ? batch_.free[counters_.used] : counters_.used;
      RequireWhole(row < index_.capacity);
      ++counters_.used;
      Take(row);
    }
  }

  void TakeStalestRows() {
    const uint32_t groups = CeilDiv(index_.capacity, kGroupSize);
    uint32_t group = counters_.hand % groups;
    for (uint32_t idle = 0; places_.size() < new_keys_.size() && idle < groups; ++idle) {
      uint64_t stalest = 0;  // staleness in the high half, `~row` in the low: ties go to low rows
      for (uint32_t row = group; row < index_.capacity; row += groups) {
        __builtin_prefetch(index_.slots + std::min(row + 8, index_.capacity - 1));
        if (batch_.pinned && batch_.pinned[row]) continue;
        stalest = std::max(stalest, uint64_t{Staleness(index_.slots[row].score)} << 32 | ~row);
      }
      if (++group == groups) group = 0;
      if (stalest >> 32 == 0) continue;
      Take(~static_cast<uint32_t>(stalest));
      counters_.hand = group;
      idle = -1;
    }
  }

  // Takes the former keys of `places_[first]` onwards out of their chains.
  void Unlink(size_t first) {
    const auto slot = [&](int64_t i) -> Slot& { return index_.slots[places_[first + i]]; };
    const int64_t count = places_.size() - first;
    std::vector<uint32_t*> heads(count);
    for (int64_t i = 0; i < count; ++i) {
      batch_.evicted[new_keys_[first + i].position] = {slot(i).low, slot(i).high, 1};
      heads[i] = &HeadOf(index_, slot(i));
    }
    const auto first_in_chain = [&](int64_t i) {
      __builtin_prefetch(heads[std::min(i + kLookAhead, count - 1)]);
      return index_.slots + std::min(*heads[i] - 1, index_.capacity - 1);
    };
    Prefetching(count, first_in_chain, [&](int64_t i) {
      uint32_t* link = heads[i];
      for (uint32_t depth = 0; *link != places_[first + i] + 1; ++depth) {
        RequireWhole(*link - 1 < index_.capacity && depth < index_.capacity);
        link = &index_.slots[*link - 1].next;
      }
      *link = slot(i).next;
    });
  }

  void Link() {
    const auto head = [&](int64_t rank) { return &HeadOf(index_, KeyOf(rank)); };
    Prefetching(places_.size(), head, [&](int64_t rank) {
      Slot& slot = index_.slots[places_[rank]];
      uint32_t& first = *head(rank);
      slot = {KeyOf(rank).low, KeyOf(rank).high, first, slot.score};
      first = places_[rank] + 1;
      batch_.fresh[new_keys_[rank].position] = places_[rank];
    });
  }

  const KeyIndex index_;
  Counters& counters_;
  const Insertion batch_;
  std::vector<Unknown> unknown_;
  std::vector<NewKey> new_keys_;  // in the order in which they first appear
  std::vector<uint32_t> places_;  // the row given to each new key, for as many as have one
};

// `also(begin, end)` runs on each range of keys once it is found.
template <typename Also>
void Find(const Workers& workers, const KeyIndex& index, const Key* keys, int64_t count,
          int32_t* rows, Also also) {
  std::atomic<bool> is_whole = true;
  ParallelFor(workers, CeilDiv(count, kKeysPerTask), [&](int64_t task) {
    const int64_t begin = task * kKeysPerTask, end = std::min(count, begin + kKeysPerTask);
    for (int64_t at = begin; at < end; at += kKeysPerBlock) {
      const int64_t size = std::min(kKeysPerBlock, end - at);
      if (!FindBlock(index, keys + at, size, rows + at)) is_whole = false;
    }
    also(begin, end);
  });
  RequireWhole(is_whole);
}

}  // namespace

void FindKeys(const Workers& workers, const KeyIndex& index, const Key* keys, int64_t count,
              int32_t* rows) {
  Find(workers, index, keys, count, rows, [](int64_t, int64_t) {});
}

void InsertKeys(const Workers& workers, const KeyIndex& index, Counters& counters,
                const Insertion& insertion) {
  RequireWhole(counters.used <= index.capacity);
  const auto clear_results = [&](int64_t begin, int64_t end) {
    std::fill(insertion.fresh + begin, insertion.fresh + end, -1);
    std::fill(insertion.evicted + begin, insertion.evicted + end, Key{});
  };
  Find(workers, index, insertion.keys, insertion.count, insertion.rows, clear_results);
  Inserter(index, counters, insertion).Run();
}

}  // namespace sparse_optax
