// Vectors of N floats. Everything that depends on the instruction set is here.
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

template <typename To, typename From>
To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(to));
  return to;
}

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

// Both return `x` where it is NaN.
template <typename V>
V Min(V x, V limit) {
  return limit < x ? limit : x;
}
template <typename V>
V Max(V x, V limit) {
  return limit > x ? limit : x;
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
  using Floats = typename VectorOf<float, N>::type;
  using Ints = typename VectorOf<int32_t, N>::type;
  using Bits = typename VectorOf<uint32_t, N>::type;
  using Halves = typename VectorOf<uint16_t, N>::type;

  static Bits Iota() { return Read<Bits>(kIota); }

  static float Sum(Floats x) {
    if constexpr (N == 1) {
      return x[0];
    } else {
      struct Pair {
        typename Lanes<N / 2>::Floats low, high;
      };
      const Pair pair = BitCast<Pair>(x);
      return Lanes<N / 2>::Sum(pair.low + pair.high);
    }
  }

  static Floats Sqrt(Floats x) {
#if defined(__AVX512F__)
    if constexpr (N == 16) return _mm512_sqrt_ps(x);
#endif
#if defined(__AVX2__)
    if constexpr (N == 8) return _mm256_sqrt_ps(x);
#endif
#if defined(__x86_64__)
    if constexpr (N == 4) return _mm_sqrt_ps(x);
#elif defined(__aarch64__)
    if constexpr (N == 4) return vsqrtq_f32(x);
#endif
    for (int i = 0; i < N; ++i) x[i] = __builtin_sqrtf(x[i]);
    return x;
  }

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

  // `from[at[i]]` for each lane, where `at` ascends by at most 1 from lane to lane.
  static Floats Pick(const float* from, const int32_t* at) {
    return Floats(Permute(Read<Bits>(from + at[0]), Bits(Read<Ints>(at) - at[0])));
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

  // `x` must fit in 16 bits.
  static Halves Narrow(Bits x) {
#if defined(__AVX2__)
    if constexpr (N == 8) {
      return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)),
                                     _mm256_extracti128_si256(__m256i(x), 1)));
    }
#endif
    return __builtin_convertvector(x, Halves);
  }

  static Floats FromFloat16(Halves x) {
#if defined(__AVX512F__)
    if constexpr (N == 16) return _mm512_cvtph_ps(__m256i(x));
#endif
#if defined(__F16C__)
    if constexpr (N == 8) return _mm256_cvtph_ps(__m128i(x));
    if constexpr (N == 4) {
      return _mm_cvtph_ps(_mm_cvtsi64_si128(BitCast<int64_t>(x)));
    }
    if constexpr (N == 1) return Floats{_cvtsh_ss(x[0])};
#elif defined(__aarch64__)
    if constexpr (N == 4) return vcvt_f32_f16(BitCast<float16x4_t>(x));
#endif
    const Bits raw = Widen(x), size = raw & 0x7fff;
    const Floats subnormal = __builtin_convertvector(Ints(size), Floats) * 0x1p-24f;
    Bits wide = (size << 13) + (112u << 23);
    wide = size >= 0x7c00 ? wide + (112u << 23) : wide;
    wide = size < 0x400 ? Bits(subnormal) : wide;
    return Floats(wide | (raw ^ size) << 16);
  }

  // float16 must hold `x` exactly.
  static Halves ToFloat16(Floats x) {
#if defined(__AVX512F__)
    if constexpr (N == 16) return Halves(_mm512_cvtps_ph(x, _MM_FROUND_TO_ZERO));
#endif
#if defined(__F16C__)
    if constexpr (N == 8) return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_ZERO));
    if constexpr (N == 4) {
      return BitCast<Halves>(_mm_cvtsi128_si64(_mm_cvtps_ph(x, _MM_FROUND_TO_ZERO)));
    }
    if constexpr (N == 1) return Halves{_cvtss_sh(x[0], _MM_FROUND_TO_ZERO)};
#elif defined(__aarch64__)
    if constexpr (N == 4) return BitCast<Halves>(vcvt_f16_f32(x));
#endif
    const Bits size = Bits(x) & 0x7fffffff;
    const Floats small = Floats(Min(size, Bits{} + 0x38800000));
    Bits half = (size - (112u << 23)) >> 13;
    half = size < 0x38800000 ? Bits(__builtin_convertvector(small * 0x1p24f, Ints)) : half;
    half = size == 0x7f800000 ? Bits{} + 0x7c00 : half;
    half = size > 0x7f800000 ? Bits{} + 0x7e00 : half;
    return Narrow(half | (Bits(x) ^ size) >> 16);
  }
};

// Calls `visit(Lanes<n>(), column)` across a row, with the widest vectors that fit.
template <typename Visit>
void ForColumns(int64_t width, Visit visit) {
  int64_t column = 0;
  for (; column + kLanes <= width; column += kLanes) visit(Lanes<kLanes>(), column);
  if (column == width) return;
  if constexpr (kLanes > 8) {
    if (column + 8 <= width) visit(Lanes<8>(), column), column += 8;
  }
  if constexpr (kLanes > 4) {
    if (column + 4 <= width) visit(Lanes<4>(), column), column += 4;
  }
  for (; column < width; ++column) visit(Lanes<1>(), column);
}

// The sum of `of(Lanes<n>(), column)` across a row.
template <typename Of>
float SumOfColumns(int64_t width, Of of) {
  typename Lanes<kLanes>::Floats wide = {};
  float rest = 0;
  ForColumns(width, [&](auto lanes, int64_t column) {
    const auto x = of(lanes, column);
    if constexpr (sizeof(x) == sizeof(wide)) {
      wide += x;
    } else {
      rest += lanes.Sum(x);
    }
  });
  return Lanes<kLanes>::Sum(wide) + rest;
}

}  // namespace
}  // namespace sparse_optax
