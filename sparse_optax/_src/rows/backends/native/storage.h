// Reading, rounding and writing each storage type. All arithmetic is in float32.
// `rows/rounding.py` computes the same random bits and the same roundings.
#pragma once

#include "kernels.h"
#include "lanes.h"

namespace sparse_optax {
namespace {

inline uint32_t RowKey(uint32_t key, int32_t row) {
  uint32_t x = key + static_cast<uint32_t>(row) * 0x9e3779b1u;
  x = (x ^ (x >> 16)) * 0x7feb352du;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  return x ^ (x >> 16);
}

// 16 random bits for each column from `column` on.
template <typename L>
typename L::Bits Noise(uint32_t row_key, int64_t column) {
  constexpr uint32_t kStride = 0x85ebca77u;
  const typename L::Bits x =
      L::Iota() * kStride + (row_key + static_cast<uint32_t>(column) * kStride);
  return ((x ^ (x >> 15)) * 0x846ca68bu) >> 16;
}

// `x`, but infinite where the bits of its magnitude reach `limit`.
template <typename L>
typename L::Floats InfiniteFrom(int32_t limit, typename L::Floats x) {
  return (typename L::Ints(x) & 0x7fffffff) >= limit ? x * __builtin_inff() : x;
}

// `Round` gives a float that the type holds exactly, which `Store` requires.
// It saturates, and is stochastic if there is a `row_key`. `Overflow` returns
// infinity for the values that a cast to the type would overflow.
template <Type kType, typename L>
struct Storage;

template <typename L>
struct Storage<Type::kFloat32, L> {
  using Floats = typename L::Floats;

  static Floats Load(const char* row, int64_t column) { return Read<Floats>(row + 4 * column); }
  static Floats Overflow(Floats x) { return x; }
  static Floats Round(Floats x, const uint32_t*, int64_t) { return x; }
  static void Store(char* row, int64_t column, Floats x) { Write(row + 4 * column, x); }
};

template <typename L>
struct Storage<Type::kBfloat16, L> {
  using Floats = typename L::Floats;
  using Bits = typename L::Bits;

  static Floats Load(const char* row, int64_t column) {
    return Floats(L::Widen(Read<typename L::Halves>(row + 2 * column)) << 16);
  }
  static Floats Overflow(Floats x) { return InfiniteFrom<L>(0x7f7f8000, x); }
  static Floats Round(Floats x, const uint32_t* row_key, int64_t column) {
    const Bits size = Bits(x) & 0x7fffffff;
    const Bits noise = row_key ? Noise<L>(*row_key, column) : 0x7fff + (size >> 16 & 1);
    // The largest values get no noise: they saturate, or stay infinite or NaN.
    const Bits can_grow = Bits(typename L::Ints(size) < 0x7f7f0000);
    return Floats((Bits(x) + (noise & can_grow)) & 0xffff0000);
  }
  static void Store(char* row, int64_t column, Floats x) {
    Write(row + 2 * column, L::Narrow(Bits(x) >> 16));
  }
};

template <typename L>
struct Storage<Type::kFloat16, L> {
  using Floats = typename L::Floats;
  using Bits = typename L::Bits;
  using Ints = typename L::Ints;

  static Floats Load(const char* row, int64_t column) {
    return L::FromFloat16(Read<typename L::Halves>(row + 2 * column));
  }
  static Floats Overflow(Floats x) { return InfiniteFrom<L>(0x477ff000, x); }  // 65520
  static Floats Round(Floats x, const uint32_t* row_key, int64_t column) {
    const Ints raw_size = Ints(x) & 0x7fffffff;
    const Ints size = Min(raw_size, Ints{} + 0x477fe000);  // 65504
    // The gap between neighbours stops shrinking at 2^-24, in the subnormals.
    const Ints gap = Max(size & 0x7f800000, Ints{} + 0x38800000) - (10 << 23);
    Floats gaps = Floats(size) * Floats((254 << 23) - gap);
    if (row_key) {
      const Ints noise = Ints(Noise<L>(*row_key, column) >> 3);
      gaps += __builtin_convertvector(noise, Floats) * 0x1p-13f;
      gaps = __builtin_convertvector(__builtin_convertvector(gaps, Ints), Floats);
    } else {
      gaps = (gaps + 0x1p23f) - 0x1p23f;
    }
    const Ints rounded = Ints(gaps * Floats(gap)) | (Ints(x) ^ raw_size);
    return raw_size < 0x7f800000 ? Floats(rounded) : x;
  }
  static void Store(char* row, int64_t column, Floats x) {
    Write(row + 2 * column, L::ToFloat16(x));
  }
};

// The two policies for finding an array's `Storage`: a type known when
// compiling, which is faster, and whichever type the array has.
template <Type kType>
struct FixedType {
  template <typename L, typename Use>
  static auto With(Type, Use use) {
    return use(Storage<kType, L>());
  }
};

struct AnyType {
  template <typename L, typename Use>
  static auto With(Type type, Use use) {
    if (type == Type::kFloat32) return use(Storage<Type::kFloat32, L>());
    if (type == Type::kBfloat16) return use(Storage<Type::kBfloat16, L>());
    return use(Storage<Type::kFloat16, L>());
  }
};

// One row of an `Array`.
template <typename Policy>
class StoredRow {
 public:
  StoredRow(const Array& array, int64_t row, bool stochastic = false)
      : data_(array.data + row * array.row_bytes),
        type_(array.type),
        stochastic_(stochastic),
        key_(RowKey(array.key, static_cast<int32_t>(row))) {}

  template <typename L>
  typename L::Floats Load(int64_t column) const {
    return Policy::template With<L>(type_, [&](auto s) { return s.Load(data_, column); });
  }

  template <typename L>
  typename L::Floats Overflow(typename L::Floats x) const {
    return Policy::template With<L>(type_, [&](auto s) { return s.Overflow(x); });
  }

  template <typename L>
  void Store(int64_t column, typename L::Floats x) const {
    Policy::template With<L>(type_, [&](auto s) {
      s.Store(data_, column, s.Round(x, stochastic_ ? &key_ : nullptr, column));
    });
  }

 private:
  char* data_;
  Type type_;
  bool stochastic_;
  uint32_t key_;
};

// Calls `use` with the `FixedType` of `type`.
template <typename Use>
void WithFixedType(Type type, Use use) {
  if (type == Type::kFloat32) return use(FixedType<Type::kFloat32>());
  if (type == Type::kBfloat16) return use(FixedType<Type::kBfloat16>());
  return use(FixedType<Type::kFloat16>());
}

// Sets `sum` to a row of `array`, or adds the row to it. Any `weights` scale it first.
template <bool kAdd, typename Policy>
void Accumulate(Policy, const Array& array, int64_t row, int64_t width, float* sum,
                const float* weights = nullptr, int64_t position = 0) {
  const StoredRow<Policy> stored(array, row);
  const auto scaled_by = [&](auto scale) {
    ForColumns(width, [&](auto lanes, int64_t column) {
      auto x = scale(stored.template Load<decltype(lanes)>(column));
      if constexpr (kAdd) x = Read<decltype(x)>(sum + column) + x;
      Write(sum + column, x);
    });
  };
  if (!weights) return scaled_by([](auto x) { return x; });
  scaled_by([weight = weights[position]](auto x) { return x * weight; });
}

// Most rows are whole cache lines of float32. Loops over such rows need no remainder handling,
// and are a quarter faster on narrow rows, so they are compiled separately.
inline bool IsWholeLines(int64_t width) { return width % 16 == 0 && 0 < width && width <= 1 << 20; }

// `width` unchanged, in a form from which the compiler can tell that `IsWholeLines` holds.
inline int64_t AsWholeLines(int64_t width) { return (uint16_t(width / 16 - 1) + int64_t{1}) * 16; }

// `WithFixedType`, with a separate case for rows of whole cache lines. `array` and `width` must be
// the local variables that `use` reads, so that the compiler can specialise its loop.
template <typename Use>
void WithRowsOf(Array& array, int64_t& width, Use use) {
  if (array.type != Type::kFloat32 || !IsWholeLines(width)) return WithFixedType(array.type, use);
  width = AsWholeLines(width);
  array.row_bytes = 4 * width;
  use(FixedType<Type::kFloat32>());
}

inline int64_t ValueRow(const Step& step, uint32_t position) {
  if (step.bags) return Min(step.bags[position], step.last_value_row);
  if (!step.inverse_length) return position;
  return static_cast<int64_t>(static_cast<__uint128_t>(step.inverse_length) * position >> 64);
}

// `Accumulate` for the gradient of the id at `position`.
template <bool kAdd, typename Policy>
void AccumulateValues(Policy type, const Step& step, uint32_t position, float* sum) {
  Accumulate<kAdd>(type, step.values, ValueRow(step, position), step.width, sum, step.weights,
                   position);
}

}  // namespace
}  // namespace sparse_optax
