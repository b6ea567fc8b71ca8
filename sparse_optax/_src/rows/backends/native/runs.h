// Running elementwise instructions on one chunk of a block. `program.h` defines these words.
#pragma once

#include "program.h"
#include "storage.h"

namespace sparse_optax {
namespace {

// A register's memory. A short register has a stride of 0, so every chunk uses the same floats.
struct Register {
  float* data = nullptr;
  int64_t stride = 0;

  float* At(int64_t position) const { return data + (position & -stride); }
};

// Runs `code` on `kVectors` vectors from `position` on.
template <int kVectors>
__attribute__((flatten)) void RunChunk(Span<Instruction> code, const Register* registers,
                                       const int32_t* row_of_element, int64_t width,
                                       int64_t position) {
  using L = Lanes<kLanes>;
  using Floats = L::Floats;
  using Ints = L::Ints;
  using Bits = L::Bits;

  Floats last[kVectors] = {};
  const auto each = [](auto visit) {
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) visit(i);
  };
  // Sets `last` to `f(last, operands...)`, which sees vectors of the type of `like`.
  const auto map = [&](auto like, auto f, auto... operands) {
    using V = decltype(like);
    [&](auto*... from) {
      each([&](int i) { last[i] = Floats(f(V(last[i]), Read<V>(from + i * kLanes)...)); });
    }(registers[operands].At(position)...);
  };
  const auto round = [&](auto type) {
    map(Floats{}, [&](auto a) { return type.Round(type.Overflow(a), nullptr, 0); });
  };
  const auto execute = [&](const Instruction& x) {
    constexpr Floats kFloats = {};
    constexpr Ints kInts = {};
    constexpr Bits kBits = {};
    switch (x.op) {
      case Op::kAdd:
        return map(kFloats, [](auto a, auto b) { return a + b; }, x.b);
      case Op::kSub:
        return map(kFloats, [](auto a, auto b) { return a - b; }, x.b);
      case Op::kMul:
        return map(kFloats, [](auto a, auto b) { return a * b; }, x.b);
      case Op::kDiv:
        return map(kFloats, [](auto a, auto b) { return a / b; }, x.b);
      case Op::kMulAdd:
        return map(kFloats, [](auto a, auto b, auto c) { return a * b + c; }, x.b, x.c);
      case Op::kMulAddMul:
        return map(
            kFloats, [](auto a, auto b, auto c, auto d) { return a * b + c * d; }, x.b, x.c, x.d);
      case Op::kMax:
        return map(kFloats, [](auto a, auto b) { return b == b ? Max(a, b) : b; }, x.b);
      case Op::kMin:
        return map(kFloats, [](auto a, auto b) { return b == b ? Min(a, b) : b; }, x.b);
      case Op::kSqrt:
        return map(kFloats, [](auto a) { return L::Sqrt(a); });
      case Op::kEq:
        return map(kFloats, [](auto a, auto b) { return a == b; }, x.b);
      case Op::kLt:
        return map(kFloats, [](auto a, auto b) { return a < b; }, x.b);
      case Op::kLe:
        return map(kFloats, [](auto a, auto b) { return a <= b; }, x.b);
      case Op::kSelect:
        return map(kBits, [](auto a, auto b, auto c) { return (a & c) | (~a & b); }, x.b, x.c);
      case Op::kSelectEq:
        return map(
            kFloats, [](auto a, auto b, auto c, auto d) { return a == b ? d : c; }, x.b, x.c, x.d);
      case Op::kAnd:
        return map(kBits, [](auto a, auto b) { return a & b; }, x.b);
      case Op::kOr:
        return map(kBits, [](auto a, auto b) { return a | b; }, x.b);
      case Op::kXor:
        return map(kBits, [](auto a, auto b) { return a ^ b; }, x.b);
      case Op::kIntAdd:
        return map(kBits, [](auto a, auto b) { return a + b; }, x.b);
      case Op::kIntSub:
        return map(kBits, [](auto a, auto b) { return a - b; }, x.b);
      case Op::kIntMul:
        return map(kBits, [](auto a, auto b) { return a * b; }, x.b);
      case Op::kIntEq:
        return map(kInts, [](auto a, auto b) { return a == b; }, x.b);
      case Op::kIntLt:
        return map(kInts, [](auto a, auto b) { return a < b; }, x.b);
      case Op::kFromInt:
        return map(kInts, [](auto a) { return __builtin_convertvector(a, Floats); });
      case Op::kFromUnsigned:
        return map(kBits, [](auto a) { return __builtin_convertvector(a, Floats); });
      case Op::kRoundToBfloat16:
        return round(Storage<Type::kBfloat16, L>());
      case Op::kRoundToFloat16:
        return round(Storage<Type::kFloat16, L>());
      default:
        return;
    }
  };

  for (const Instruction* x = code.data; x < code.data + code.count; ++x) {
    if (x->op == Op::kSpread) {
      const float* rows = registers[x->a].data;
      const int32_t* at = row_of_element + position;
      if (width % kLanes) {
        each([&](int i) { last[i] = L::Pick(rows, at + i * kLanes); });
      } else {
        each([&](int i) { last[i] = Floats(Bits{} + Read<uint32_t>(rows + at[i * kLanes])); });
      }
    } else {
      if (x->a != kLastResult) map(Floats{}, [](auto, auto a) { return a; }, x->a);
      execute(*x);
    }
    if (x->result != kLastResult) {
      float* to = registers[x->result].At(position);
      each([&](int i) { Write(to + i * kLanes, last[i]); });
    }
  }
}

}  // namespace
}  // namespace sparse_optax
