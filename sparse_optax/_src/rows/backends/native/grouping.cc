// Finding repeated ids. Whether an id is new cannot be predicted, so nothing here branches
// on one. Each loop does one small thing to a whole list, so the CPU overlaps its iterations.
// This file is compiled once per instruction set, as KERNEL_SET.
#include "lanes.h"
#include "lists.h"

namespace sparse_optax {
namespace {

// Two lists that grow side by side.
struct Pairs {
  uint32_t *left, *right;
  uint32_t count = 0;

  // Appends the lanes that `flags` marks. It may write a whole vector past the old end.
  template <typename L, typename Flags>
  void Keep(L, Flags flags, typename L::Bits x, typename L::Bits y) {
    const uint32_t mask = L::Mask(flags);
    Write(left + count, L::Compress(mask, x));
    Write(right + count, L::Compress(mask, y));
    count += __builtin_popcount(mask);
  }
};

template <typename L>
typename L::Bits BitsAt(L, const void* list, int64_t i) {
  return Read<typename L::Bits>(static_cast<const uint32_t*>(list) + i);
}

template <typename L>
typename L::Bits Counting(L, int64_t from) {
  return L::Iota() + static_cast<uint32_t>(from);
}

// `to` and `at` may be the same array.
inline void Gather(const uint32_t* from, const uint32_t* at, uint32_t count, uint32_t* to) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) to[i] = from[at[i]];
}

// Appends to `to` each id in `[begin, end)` that is in the table and wanted, with its position.
template <typename IsWanted>
__attribute__((flatten)) uint32_t Select(const Ids& ids, int64_t begin, int64_t end, Pairs to,
                                         IsWanted is_wanted) {
  const uint32_t num_rows = static_cast<uint32_t>(ids.num_rows >> 31 ? 1u << 31 : ids.num_rows);
  const int32_t* data = ids.data + begin;
  InVectors(end - begin, [&](auto lanes, int64_t i) {
    const auto id = BitsAt(lanes, data, i);
    const auto flags = (id < num_rows) & is_wanted(lanes, begin + i, id);
    to.Keep(lanes, flags, id, Counting(lanes, begin + i));
  });
  return to.count;
}

uint32_t SelectPart(const Ids& ids, int64_t begin, int64_t end, int part, int num_parts,
                    uint32_t* rows, uint32_t* positions) {
  const uint32_t share = ~0u / num_parts, first = part * share;
  const uint32_t last = part + 1 == num_parts ? ~first : share - 1;
  return Select(ids, begin, end, {rows, positions}, [=](auto, int64_t, auto id) {
    // Sixteen rows share a cache line of row-wise state, so they share a part.
    return (id >> 4) * 0x9e3779b1u - first <= last;
  });
}

uint32_t SelectSingles(const Ids& ids, int64_t begin, int64_t end, const Listing* listing,
                       uint32_t* rows, uint32_t* positions) {
  return Select(ids, begin, end, {rows, positions}, [=](auto lanes, int64_t i, auto) {
    return lanes.Widen(Read<typename decltype(lanes)::Halves>(listing + i)) == uint32_t{kOnce};
  });
}

class RepeatFinder {
 public:
  RepeatFinder(Entries entries, uint32_t* scratch) : entries_(entries), free_(scratch) {}

  __attribute__((flatten)) Repeats Find() {
    const uint32_t count = entries_.count;
    const Pairs later = MatchAll();
    // `table_` flags the first entries of repeated rows, and then holds their numbers.
    __builtin_memset(table_, 0, count * sizeof(uint32_t));
#pragma GCC unroll 4
    for (int64_t i = 0; i < later.count; ++i) table_[later.left[i]] = 1;
    Pairs firsts = {open_.left, open_.right};
    InVectors(count, [&](auto lanes, int64_t i) {
      firsts.Keep(lanes, BitsAt(lanes, table_, i) != 0, BitsAt(lanes, entries_.rows, i),
                  Counting(lanes, i));
    });
    for (uint32_t i = 0; i < firsts.count; ++i) table_[firsts.right[i]] = i;
    Gather(table_, later.left, later.count, later.left);
    Gather(entries_.positions, firsts.right, firsts.count, firsts.right);
    Gather(entries_.positions, later.right, later.count, later.right);
    return {{firsts.left, firsts.right, firsts.count}, {later.left, later.right, later.count}};
  }

 private:
  uint32_t* NewList() { return (free_ += entries_.count) - entries_.count; }

  // Pairs the index of each row's first entry with those of its later ones, in order.
  Pairs MatchAll() {
    Pairs later = {NewList(), NewList()};
    open_ = {NewList(), NewList(), entries_.count};
    firsts_ = NewList();
    first_rows_ = NewList();
    table_ = free_;
    InVectors(open_.count,
              [&](auto lanes, int64_t i) { Write(open_.right + i, Counting(lanes, i)); });
    const uint32_t* rows = entries_.rows;
    for (uint32_t salt = 0; open_.count > 1; salt += 0x6a09e667u, rows = open_.left) {
      later = Match(rows, salt, later);
    }
    return later;
  }

  // One round of matching. Each unmatched entry writes its index to the hash table slot of its row,
  // and the earliest wins. An entry that finds its own row there is matched. One that finds another
  // row stays in `open_`, to try again with another `salt`.
  Pairs Match(const uint32_t* rows, uint32_t salt, Pairs later) {
    const uint32_t count = open_.count, *indices = open_.right;
    uint32_t *firsts = firsts_, *first_rows = first_rows_, *table = table_;
    const int shift = __builtin_clz(count) - 1;
    InVectors(count, [&](auto lanes, int64_t i) {
      // Two rounds, so that no stride of ids clusters in the top bits.
      const auto x = (BitsAt(lanes, rows, i) + salt) * 0x9e3779b1u;
      Write(firsts + i, (x ^ x >> 15) * 0x85ebca77u >> shift);
    });
#pragma GCC unroll 4
    for (int64_t i = int64_t{count} - 1; i >= 0; --i) table[firsts[i]] = indices[i];
    Gather(table, firsts, count, firsts);

    Pairs losers = {firsts, open_.right}, open = {open_.left, open_.right};
    InVectors(count, [&](auto lanes, int64_t i) {
      const auto first = BitsAt(lanes, firsts, i), own = BitsAt(lanes, indices, i);
      losers.Keep(lanes, first != own, first, own);
    });
    Gather(entries_.rows, losers.left, losers.count, first_rows);
    Gather(entries_.rows, losers.right, losers.count, open.left);
    InVectors(losers.count, [&](auto lanes, int64_t i) {
      const auto row = BitsAt(lanes, open.left, i), own = BitsAt(lanes, losers.right, i);
      const auto is_repeat = row == BitsAt(lanes, first_rows, i);
      later.Keep(lanes, is_repeat, BitsAt(lanes, losers.left, i), own);
      open.Keep(lanes, ~is_repeat, row, own);
    });
    open_ = open;
    return later;
  }

  const Entries entries_;
  uint32_t *free_, *firsts_ = nullptr, *first_rows_ = nullptr, *table_ = nullptr;
  Pairs open_ = {};  // the rows and indices of the entries that are not yet matched
};

Repeats FindRepeats(Entries entries, uint32_t* scratch) {
  return RepeatFinder(entries, scratch).Find();
}

}  // namespace

const KernelSet KERNEL_SET = {INSTRUCTION_SET, SelectPart, SelectSingles, FindRepeats};

}  // namespace sparse_optax
