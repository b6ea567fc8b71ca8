// Prefetching rows. The kernels spend their time waiting on memory, not computing.
#pragma once

#include "lists.h"

namespace sparse_optax {
namespace {

constexpr int64_t kLineBytes = 64;
// After this much of a row, the hardware prefetcher takes over.
constexpr int64_t kMaxPrefetchBytes = 1024;

inline bool IsListed(const Ids& ids, int64_t position) {
  return static_cast<uint64_t>(ids.data[position]) < static_cast<uint64_t>(ids.num_rows);
}

inline void PrefetchRow(const char* rows, int64_t row, int64_t row_bytes) {
  // GCC deletes calls of a function that does nothing but prefetch.
  asm volatile("");
  const char* start = rows + row * row_bytes;
  __builtin_prefetch(start);
  // XLA aligns arrays to cache lines, so a short row whose size is a power of two lies within one.
  if (row_bytes < kLineBytes && (row_bytes & (row_bytes - 1)) == 0) return;
  const int64_t bytes = row_bytes < kMaxPrefetchBytes ? row_bytes : kMaxPrefetchBytes;
  for (int64_t at = kLineBytes; at < bytes; at += kLineBytes) __builtin_prefetch(start + at);
  if (bytes % kLineBytes) __builtin_prefetch(start + bytes - 1);
}

// How many rows to look ahead, if each takes `bytes` from memory.
inline uint32_t PrefetchDistance(int64_t bytes) {
  const int64_t rows = 6144 / (bytes + kLineBytes);
  return static_cast<uint32_t>(rows < 3 ? 3 : rows > 32 ? 32 : rows);
}

}  // namespace
}  // namespace sparse_optax
