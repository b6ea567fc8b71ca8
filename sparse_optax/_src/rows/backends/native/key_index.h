// The C++ version of `keys/key_index.py`, which explains the format. Both leave the same bytes.
#pragma once

#include <cstdint>

#include "parallel.h"

namespace sparse_optax {

struct Key {
  uint32_t low, high, is_key;
};

// Links are rows plus one, and 0 ends a chain.
struct Slot {
  uint32_t low, high, next, score;
};

struct Counters {
  uint32_t used, clock, hand;
};

struct KeyIndex {
  Slot* slots;
  uint32_t* heads;
  uint32_t capacity;
};

struct Insertion {
  const Key* keys;
  int64_t count;
  bool evicts;
  uint32_t time_mask;
  // The results, with an entry for each key.
  int32_t *rows, *fresh;
  Key* evicted;
  // See `Placing` in key_index.py. Either may be null.
  const uint32_t* free = nullptr;
  const uint8_t* pinned = nullptr;
};

// These throw std::invalid_argument if they meet a link or a counter that is out of range.
void FindKeys(const Workers& workers, const KeyIndex& index, const Key* keys, int64_t count,
              int32_t* rows);

void InsertKeys(const Workers& workers, const KeyIndex& index, Counters& counters,
                const Insertion& insertion);

}  // namespace sparse_optax
