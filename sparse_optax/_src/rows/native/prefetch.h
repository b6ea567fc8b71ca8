// Asking for rows before they are needed: the kernels wait on memory, not maths.
#pragma once

#include <cstdint>

namespace sparse_optax {
namespace {

constexpr int64_t kLineBytes = 64;
// Beyond this much of a row, the hardware has caught on.
constexpr int64_t kMaxPrefetchBytes = 1024;

inline void PrefetchRow(const char* rows, int64_t row, int64_t row_bytes) {
  const char* start = rows + row * row_bytes;
  const int64_t bytes = row_bytes < kMaxPrefetchBytes ? row_bytes : kMaxPrefetchBytes;
  if (bytes == 0) return;
  for (int64_t at = 0; at < bytes; at += kLineBytes) __builtin_prefetch(start + at);
  if (bytes % kLineBytes) __builtin_prefetch(start + bytes - 1);
}

// How many rows to look ahead, if each takes `bytes` from memory.
inline uint32_t PrefetchDistance(int64_t bytes) {
  const int64_t rows = 6144 / (bytes + kLineBytes);
  return static_cast<uint32_t>(rows < 3 ? 3 : rows > 32 ? 32 : rows);
}

}  // namespace
}  // namespace sparse_optax
