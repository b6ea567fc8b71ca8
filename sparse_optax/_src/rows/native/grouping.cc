#include "grouping.h"

#include <algorithm>
#include <cstring>

namespace sparse_optax {
namespace {

constexpr uint32_t kNone = ~0u;
constexpr uint64_t kEachByte = 0x0101010101010101;

int CeilLog2(int64_t x) {
  int bits = 0;
  while ((int64_t{1} << bits) < x) ++bits;
  return bits;
}

// Two rounds, so that no stride of ids clusters in the top bits.
uint32_t Hash(uint32_t x) {
  x *= 0x9e3779b1u;
  return (x ^ (x >> 15)) * 0x85ebca77u;
}

// A minimum that the compiler cannot turn into a branch.
uint32_t Earlier(uint32_t a, uint32_t b) {
  uint32_t least = std::min(a, b);
  asm("" : "+r"(least));
  return least;
}

// A bit for each of 64 bytes, all below 128, that equals `wanted`.
uint64_t Matches(const uint8_t* bytes, uint8_t wanted) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  uint64_t matches = 0;
  for (int i = 0; i < 8; ++i) {
    uint64_t word;
    std::memcpy(&word, bytes + 8 * i, 8);
    const uint64_t flags = (0x80 * kEachByte - (word ^ wanted * kEachByte)) & 0x80 * kEachByte;
    matches |= (flags * 0x0002040810204081 >> 56) << (8 * i);
  }
  return matches;
}

}  // namespace

void Parts::Assign(const Ids& ids, int count) {
  const uint32_t num_rows = static_cast<uint32_t>(std::min<int64_t>(ids.num_rows, 1u << 31));
  const int64_t size = ids.count;
  ids_ = ids;
  part_of_.assign((size + 63) / 64 * 64, kMaxCount);
  const int32_t* __restrict data = ids.data;
  uint8_t* __restrict part_of = part_of_.data();
  for (int64_t i = 0; i < size; ++i) {
    // Sixteen rows share a cache line of row-wise state, so they share a part.
    const uint32_t id = static_cast<uint32_t>(data[i]), block = id >> 4;
    const uint16_t hash = static_cast<uint16_t>((block ^ block >> 7 ^ block >> 16) * 0x9e37);
    const uint8_t part = static_cast<uint8_t>(hash * static_cast<uint16_t>(count) >> 16);
    part_of[i] = id < num_rows ? part : kMaxCount;
  }
}

Span<Entry> Parts::Select(int part, Reused<Entry>& scratch) const {
  const int32_t* ids = ids_.data;
  Entry* entries = nullptr;
  uint32_t count = 0;
  for (uint32_t start = 0, end = part_of_.size(); start < end; start += 64) {
    entries = scratch.AtLeast(int64_t{count} + 64);
    for (uint64_t bits = Matches(&part_of_[start], part); bits; bits &= bits - 1) {
      const uint32_t position = start + __builtin_ctzll(bits);
      entries[count++] = {static_cast<uint32_t>(ids[position]), position};
    }
  }
  return {entries, count};
}

// Whether an id is new cannot be predicted, so no branch here depends on it.
Repeats RepeatFinder::Find(Span<Entry> listed) {
  // A probe that meets another id costs a wrong branch, so the table stays sparse.
  const int bits = std::clamp(CeilLog2(int64_t{6} * listed.count), 1, 32);
  const uint32_t mask = static_cast<uint32_t>((uint64_t{1} << bits) - 1);
  uint32_t* first_at = numbers_.AtLeast(int64_t{1} << bits);
  std::fill_n(first_at, int64_t{1} << bits, kNone);
  const Entry* entries = listed.data;
  Entry* later = later_.AtLeast(listed.count);
  uint32_t num_later = 0;
  for (uint32_t i = 0; i < listed.count; ++i) {
    const Entry entry = entries[i];
    uint32_t at = Hash(entry.row) >> (32 - bits), first;
    while (entries[first = Earlier(first_at[at], i)].row != entry.row) at = (at + 1) & mask;
    first_at[at] = first;
    later[num_later] = {first, entry.position};
    num_later += first != i;
  }

  uint32_t* number_of = first_at;
  std::fill_n(number_of, listed.count, kNone);
  Entry* firsts = firsts_.AtLeast(num_later);
  uint32_t num_firsts = 0;
  for (uint32_t i = 0; i < num_later; ++i) {
    const uint32_t first = later[i].row, number = Earlier(number_of[first], num_firsts);
    later[i].row = number_of[first] = number;
    firsts[num_firsts] = entries[first];
    num_firsts += number == num_firsts;
  }
  return {{firsts, num_firsts}, {later, num_later}};
}

}  // namespace sparse_optax
