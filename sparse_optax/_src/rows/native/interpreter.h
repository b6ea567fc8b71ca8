// Runs a `Program` on blocks of rows that stay in the first cache. The rows of the
// next block are asked for between instructions, so that they arrive meanwhile.
#pragma once

#include <math.h>

#include "prefetch.h"
#include "program.h"
#include "storage.h"

namespace sparse_optax {
namespace {

class Interpreter {
 public:
  Interpreter(const Step& step, Span<Entry> entries, const float* sums, float* scratch)
      : step_(step), program_(*step.program), entries_(entries), sums_(sums), scratch_(scratch) {
    for (uint32_t i = 0; i < program_.scalars.count; ++i) {
      const Bits value = Bits{} + Read<uint32_t>(program_.scalars.data + i);
      for (int at = 0; at < kChunk; at += kLanes) Write(scratch + i * kChunk + at, value);
    }
  }

  void Run() {
    const Span<Instruction> code = program_.instructions;
    // In 65,536ths of a row, so that the requests are spread evenly.
    const int64_t pace = (program_.block_rows << 16) / code.count + 1;
    for (first_ = 0; first_ < entries_.count; first_ += rows_) {
      rows_ = Min(program_.block_rows, entries_.count - first_);
      const int64_t next = first_ + rows_ + kLead;
      for (uint32_t i = 0; i < code.count; ++i) {
        PrefetchUpTo(next + ((i + 1) * pace >> 16));
        Execute(code.data[i]);
      }
    }
  }

 private:
  using L = Lanes<kLanes>;
  using Floats = L::Floats;
  using Ints = L::Ints;
  using Bits = L::Bits;

  static constexpr int64_t kLead = 4;

  void PrefetchUpTo(int64_t end) {
    for (; prefetched_ < Min<int64_t>(end, entries_.count); ++prefetched_) {
      const Entry entry = entries_.data[prefetched_];
      if (!sums_) PrefetchRow(step_.values.data, ValueRow(step_, entry), step_.values.row_bytes);
      for (uint32_t i = 0; i < program_.arrays.count; ++i) {
        const Array& array = program_.arrays.data[i];
        PrefetchRow(array.data, entry.row, array.row_bytes);
      }
    }
  }

  // A scalar is one chunk, which is read again and again.
  struct Register {
    float* data;
    int64_t stride;
  };

  Register At(int64_t index) const {
    const int64_t scalars = program_.scalars.count;
    if (index < scalars) return {scratch_ + index * kChunk, 0};
    return {scratch_ + scalars * kChunk + (index - scalars) * program_.register_floats, 1};
  }

  int64_t Width(const Instruction& x) const { return x.is_wide ? step_.width : 1; }

  template <typename V, int kStep, typename F, typename... Registers>
  static void Loop(float* result, int64_t count, F f, Registers... operands) {
    for (const float* end = result + count; result < end; result += kStep) {
#pragma GCC unroll 16
      for (int at = 0; at < kStep; at += kLanes) {
        Write(result + at, f(Read<V>(operands.data + at)...));
      }
      ((operands.data += operands.stride * kStep), ...);
    }
  }

  // Applies `f` to vectors of type `V`. What it gives beyond the block is never used.
  template <typename V, typename F, typename... Indices>
  void Map(const Instruction& x, F f, Indices... operands) const {
    float* result = At(x.result).data;
    if (x.is_wide) return Loop<V, kChunk>(result, rows_ * step_.width, f, At(operands)...);
    Loop<V, kLanes>(result, rows_, f, At(operands)...);
  }

  template <typename V = Floats, typename F>
  void Unary(const Instruction& x, F f) const {
    Map<V>(x, f, x.a);
  }
  template <typename V = Floats, typename F>
  void Binary(const Instruction& x, F f) const {
    Map<V>(x, f, x.a, x.b);
  }

  // For the functions of the C library, which take one number at a time.
  template <typename F>
  void PairByPair(const Instruction& x, F f) const {
    const Register result = At(x.result), a = At(x.a), b = At(x.b);
    for (int64_t i = 0, count = rows_ * Width(x); i < count; ++i) {
      result.data[i] = f(a.data[i * a.stride], b.data[i * b.stride]);
    }
  }
  void OneByOne(const Instruction& x, float (*f)(float)) const {
    PairByPair(x, [f](float a, float) { return f(a); });
  }

  template <Type kType>
  void Round(const Instruction& x) const {
    using S = Storage<kType, L>;
    Unary(x, [](Floats a) { return S::Round(S::Overflow(a), nullptr, 0); });
  }

  template <typename RowOf>
  __attribute__((flatten)) void Load(const Instruction& x, const Array array, RowOf row_of) const {
    const int64_t width = Width(x);
    float* to = At(x.result).data;
    WithFixedType(array.type, [&](auto type) {
      for (int64_t i = first_, end = first_ + rows_; i < end; ++i, to += width) {
        Accumulate<false>(type, array, row_of(i), width, to);
      }
    });
  }

  template <typename RowOf>
  __attribute__((flatten)) void Store(const Instruction& x, const Array array, RowOf row_of) const {
    const int64_t width = Width(x);
    const float* from = At(x.a).data;
    WithFixedType(array.type, [&](auto type) {
      for (int64_t i = first_, end = first_ + rows_; i < end; ++i, from += width) {
        const StoredRow<decltype(type)> row(array, row_of(i), array.key > kNearest);
        ForColumns(width, [&](auto lanes, int64_t column) {
          using Own = decltype(lanes);
          auto value = Read<typename Own::Floats>(from + column);
          if (array.key == kPlain) value = row.template Overflow<Own>(value);
          row.template Store<Own>(column, value);
        });
      }
    });
  }

  static Array Float32(const float* data, int64_t width) {
    return {reinterpret_cast<char*>(const_cast<float*>(data)), Type::kFloat32, 4 * width};
  }

  void Take(const Instruction& x) const {
    const Span<float> from = program_.shared.data[x.b];
    const float* indices = At(x.a).data;
    float* to = At(x.result).data;
    for (int64_t i = 0, count = rows_; i < count; ++i) {
      to[i] = from.data[Min<int64_t>(Max(Read<int32_t>(indices + i), 0), from.count - 1)];
    }
  }

  // Each row overwrites what the one before it spilled.
  void Spread(const Instruction& x) const {
    const Register from = At(x.a);
    const int64_t width = step_.width;
    float* to = At(x.result).data;
    for (int64_t i = 0, count = rows_; i < count; ++i, to += width) {
      const Bits value = Bits{} + Read<uint32_t>(from.data + i * from.stride);
      for (int64_t at = 0; at < width; at += kLanes) Write(to + at, value);
    }
  }

  __attribute__((flatten)) void Sum(const Instruction& x) const {
    const int64_t width = step_.width;
    const float* from = At(x.a).data;
    float* to = At(x.result).data;
    for (int64_t i = 0, count = rows_; i < count; ++i, from += width) {
      to[i] = SumOfColumns(width, [&](auto lanes, int64_t column) {
        return Read<typename decltype(lanes)::Floats>(from + column);
      });
    }
  }

  void Execute(const Instruction& x) const {
    const Entry* entries = entries_.data;
    const auto listed = [entries](int64_t i) { return entries[i].row; };
    switch (x.op) {
      case Op::kLoadValues:
        if (sums_) return Load(x, Float32(sums_, step_.width), [](int64_t i) { return i; });
        return Load(x, step_.values, [&](int64_t i) { return ValueRow(step_, entries[i]); });
      case Op::kLoad:
        return Load(x, program_.arrays.data[x.b], listed);
      case Op::kStore:
        return Store(x, program_.arrays.data[x.b], listed);
      case Op::kEmit:
        return Store(x, Float32(step_.updates, step_.update_width),
                     [entries](int64_t i) { return entries[i].position; });
      case Op::kTake:
        return Take(x);
      case Op::kSpread:
        return Spread(x);
      case Op::kSum:
        return Sum(x);
      case Op::kAdd:
        return Binary(x, [](auto a, auto b) { return a + b; });
      case Op::kSub:
        return Binary(x, [](auto a, auto b) { return a - b; });
      case Op::kMul:
        return Binary(x, [](auto a, auto b) { return a * b; });
      case Op::kDiv:
        return Binary(x, [](auto a, auto b) { return a / b; });
      case Op::kMax:
        return Binary(x, [](auto a, auto b) { return b == b ? Max(a, b) : b; });
      case Op::kMin:
        return Binary(x, [](auto a, auto b) { return b == b ? Min(a, b) : b; });
      case Op::kSqrt:
        return Unary(x, [](auto a) { return L::Sqrt(a); });
      case Op::kEq:
        return Binary(x, [](auto a, auto b) { return a == b; });
      case Op::kLt:
        return Binary(x, [](auto a, auto b) { return a < b; });
      case Op::kLe:
        return Binary(x, [](auto a, auto b) { return a <= b; });
      case Op::kSelect:
        return Map<Bits>(
            x, [](auto a, auto b, auto c) { return (a & c) | (~a & b); }, x.a, x.b, x.c);
      case Op::kAnd:
        return Binary<Bits>(x, [](auto a, auto b) { return a & b; });
      case Op::kOr:
        return Binary<Bits>(x, [](auto a, auto b) { return a | b; });
      case Op::kXor:
        return Binary<Bits>(x, [](auto a, auto b) { return a ^ b; });
      case Op::kIntAdd:
        return Binary<Bits>(x, [](auto a, auto b) { return a + b; });
      case Op::kIntSub:
        return Binary<Bits>(x, [](auto a, auto b) { return a - b; });
      case Op::kIntMul:
        return Binary<Bits>(x, [](auto a, auto b) { return a * b; });
      case Op::kIntEq:
        return Binary<Ints>(x, [](auto a, auto b) { return a == b; });
      case Op::kIntLt:
        return Binary<Ints>(x, [](auto a, auto b) { return a < b; });
      case Op::kFromInt:
        return Unary<Ints>(x, [](auto a) { return __builtin_convertvector(a, Floats); });
      case Op::kFromUnsigned:
        return Unary<Bits>(x, [](auto a) { return __builtin_convertvector(a, Floats); });
      case Op::kRoundToBfloat16:
        return Round<Type::kBfloat16>(x);
      case Op::kRoundToFloat16:
        return Round<Type::kFloat16>(x);
      case Op::kPow:
        return PairByPair(x, powf);
      case Op::kExp:
        return OneByOne(x, expf);
      case Op::kExp2:
        return OneByOne(x, exp2f);
      case Op::kExpm1:
        return OneByOne(x, expm1f);
      case Op::kLog:
        return OneByOne(x, logf);
      case Op::kLog1p:
        return OneByOne(x, log1pf);
      case Op::kTanh:
        return OneByOne(x, tanhf);
      case Op::kCbrt:
        return OneByOne(x, cbrtf);
      case Op::kFloor:
        return OneByOne(x, floorf);
      case Op::kCeil:
        return OneByOne(x, ceilf);
      case Op::kCount:
        return;
    }
  }

  const Step step_;
  const Program program_;
  const Span<Entry> entries_;
  const float* const sums_;
  float* const scratch_;
  int64_t first_ = 0, rows_ = 0, prefetched_ = 0;
};

}  // namespace
}  // namespace sparse_optax
