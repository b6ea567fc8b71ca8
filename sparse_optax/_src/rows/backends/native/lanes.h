// Vectors of N integers. Everything that depends on the instruction set is here.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace sparse_optax {
namespace {

constexpr int kLanes = LANES;  // set by the build

template <typename T>
T Read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof(value));
  return value;
}

template <typename T>
void Write(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof(value));
}

template <typename T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

constexpr uint32_t kIota[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// For each 8-bit mask, the indices of its set bits, packed into four bits each.
struct MarkedLanes {
  uint32_t of[256] = {};

  constexpr MarkedLanes() {
    for (int mask = 0; mask < 256; ++mask) {
      for (int lane = 7; lane >= 0; --lane) {
        if (mask >> lane & 1) of[mask] = of[mask] << 4 | lane;
      }
    }
  }
};
constexpr MarkedLanes kMarkedLanes;

template <int N>
struct Lanes {
  using Ints = typename VectorOf<int32_t, N>::type;
  using Bits = typename VectorOf<uint32_t, N>::type;
  using Halves = typename VectorOf<uint16_t, N>::type;

  static Bits Iota() { return Read<Bits>(kIota); }

  // `x[lanes[i]]` in each lane.
  static Bits Permute(Bits x, Bits lanes) {
#if defined(__AVX512F__)
    if constexpr (N == 16) return Bits(_mm512_permutexvar_epi32(__m512i(lanes), __m512i(x)));
#endif
#if defined(__AVX2__)
    if constexpr (N == 8) return Bits(_mm256_permutevar8x32_epi32(__m256i(x), __m256i(lanes)));
#elif defined(__aarch64__)
    if constexpr (N == 4) {
      return Bits(vqtbl1q_u8(uint8x16_t(x), uint8x16_t(lanes * 0x04040404 + 0x03020100)));
    }
#endif
    Bits picked = x;
    for (int i = 0; i < N; ++i) picked[i] = x[lanes[i]];
    return picked;
  }

  // A bit for each lane of a comparison.
  static uint32_t Mask(Ints flags) {
#if defined(__AVX512F__)
    if constexpr (N == 16) return _mm512_movepi32_mask(__m512i(flags));
#endif
#if defined(__AVX2__)
    if constexpr (N == 8) return _mm256_movemask_ps(__m256(flags));
#endif
#if defined(__x86_64__)
    if constexpr (N == 4) return _mm_movemask_ps(__m128(flags));
#elif defined(__aarch64__)
    if constexpr (N == 4) return vaddvq_u32(uint32x4_t(Bits(flags) & 1 << Iota()));
#endif
    uint32_t mask = 0;
    for (int i = 0; i < N; ++i) mask |= flags[i] & 1 << i;
    return mask;
  }

  // The lanes that `mask` marks, moved to the front.
  static Bits Compress(uint32_t mask, Bits x) {
#if defined(__AVX512F__)
    if constexpr (N == 16) return Bits(_mm512_mask_compress_epi32(__m512i(x), mask, __m512i(x)));
#endif
    return Permute(x, (Bits{} + kMarkedLanes.of[mask]) >> 4 * Iota() & 7);
  }

  static Bits Widen(Halves x) {
#if defined(__AVX512F__)
    if constexpr (N == 16) return Bits(_mm512_cvtepu16_epi32(__m256i(x)));
#endif
#if defined(__AVX2__)
    if constexpr (N == 8) return Bits(_mm256_cvtepu16_epi32(__m128i(x)));
#endif
    return __builtin_convertvector(x, Bits);
  }
};

// Calls `visit(Lanes<n>(), start)` over `count` items, with the widest vectors that fit.
template <typename Visit>
void InVectors(int64_t count, Visit visit) {
  int64_t start = 0;
  for (; start + kLanes <= count; start += kLanes) visit(Lanes<kLanes>(), start);
  if (start == count) return;
  if constexpr (kLanes > 8) {
    if (start + 8 <= count) visit(Lanes<8>(), start), start += 8;
  }
  if constexpr (kLanes > 4) {
    if (start + 4 <= count) visit(Lanes<4>(), start), start += 4;
  }
  for (; start < count; ++start) visit(Lanes<1>(), start);
}

}  // namespace
}  // namespace sparse_optax
