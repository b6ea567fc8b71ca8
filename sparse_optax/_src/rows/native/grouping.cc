#include "grouping.h"

#include <algorithm>
#include <utility>

namespace sparse_optax {
namespace {

int CeilLog2(int64_t x) {
  int bits = 0;
  while ((int64_t{1} << bits) < x) ++bits;
  return bits;
}

// The top `bits` bits of a hash. Two rounds, so that no stride of ids clusters.
uint64_t Hash(uint32_t x, int bits) {
  x *= 0x9e3779b1u;
  x = (x ^ (x >> 15)) * 0x85ebca77u;
  return uint64_t{x} >> (32 - bits);
}

template <typename T>
void Grow(std::vector<T>& vector, size_t size) {
  if (vector.size() < size) vector.resize(size);
}

}  // namespace

void Buckets::Deal(const Ids& shared_ids, int64_t min_count) {
  const Ids ids = shared_ids;
  const int bits = std::min(CeilLog2(min_count), 12);
  const uint64_t padding = uint64_t{1} << bits;
  // Neighbouring rows share cache lines and page tables, so they share a bucket.
  const int block_bits = std::clamp(CeilLog2(ids.num_rows) - bits - 4, 0, 8);
  const auto bucket_of = [&](int64_t i) {
    const uint32_t block = static_cast<uint32_t>(ids.data[i]) >> block_bits;
    return ids.IsListed(i) ? uint64_t{block * 0x9e3779b1u} >> (32 - bits) : padding;
  };

  Grow(entries_, ids.count);
  ends_.assign(padding + 1, 0);
  uint32_t* next = ends_.data();
  for (int64_t i = 0; i < ids.count; ++i) ++next[bucket_of(i)];
  uint32_t total = 0;
  for (uint32_t& size : ends_) total += std::exchange(size, total);
  Entry* entries = entries_.data();
  for (int64_t i = 0; i < ids.count; ++i) {
    entries[next[bucket_of(i)]++] = {ids.data[i], static_cast<uint32_t>(i)};
  }
}

void Grouper::Reserve(size_t entries) {
  Grow(rows_, entries + 1);
  Grow(starts_, entries + 2);
  Grow(positions_, entries + 1);
  Grow(group_of_, entries);
}

Groups Grouper::Group(const Entry* entries, const Entry* end) {
  const uint32_t size = static_cast<uint32_t>(end - entries);
  Reserve(size);
  const int bits = std::min(CeilLog2(3 * int64_t{size}), 32);
  const uint64_t mask = (uint64_t{1} << bits) - 1;
  seen_.assign(mask + 1, {-1, 0});
  Seen* seen = seen_.data();
  int32_t* rows = rows_.data();
  uint32_t *starts = starts_.data(), *positions = positions_.data();
  uint32_t* group_of = group_of_.data();

  // Whether an id is new cannot be predicted, so no branch depends on it.
  std::fill_n(starts, size + 2, 0);
  uint32_t count = 0;
  for (uint32_t i = 0; i < size; ++i) {
    const int32_t id = entries[i].id;
    uint64_t at = Hash(id, bits);
    while (std::min<uint32_t>(seen[at].id ^ id, ~seen[at].id) != 0) at = (at + 1) & mask;
    const uint32_t is_new = static_cast<uint32_t>(seen[at].id) >> 31;
    const uint32_t group = seen[at].group | (count & -is_new);
    seen[at] = {id, group};
    rows[count] = id;
    count += is_new;
    group_of[i] = group;
    ++starts[group + 2];
  }
  // Shifted by one, so that dealing the positions leaves each start in place.
  for (uint32_t group = 0; group < count; ++group) starts[group + 2] += starts[group + 1];
  for (uint32_t i = 0; i < size; ++i) {
    positions[starts[group_of[i] + 1]++] = entries[i].position;
  }
  return {rows, starts, positions, count};
}

Groups Grouper::OneEach(const Ids& ids, int64_t begin, int64_t end) {
  Reserve(end - begin);
  uint32_t count = 0;
  for (int64_t i = begin; i < end; ++i) {
    rows_[count] = ids.data[i];
    positions_[count] = static_cast<uint32_t>(i);
    count += ids.IsListed(i);
  }
  for (uint32_t group = 0; group <= count; ++group) starts_[group] = group;
  return {rows_.data(), starts_.data(), positions_.data(), count};
}

}  // namespace sparse_optax
