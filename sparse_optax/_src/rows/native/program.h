// Any rule as a short program, which `encoding.py` writes and `interpreter.h` runs.
// Like `kernels.h`, this holds plain data only.
#pragma once

#include "kernels.h"

namespace sparse_optax {

// In the order of `OPS` in `encoding.py`. A register holds 32 bits for each element of
// a block of rows, or for each row. True is all ones.
enum class Op : int32_t {
  // These go between registers and memory. `b` names the array.
  kLoadValues,
  kLoad,
  kStore,
  kEmit,
  kTake,  // looks `a` up in a shared vector
  // These go between rows and their elements.
  kSpread,
  kSum,
  // The rest treat each number alone.
  kAdd,
  kSub,
  kMul,
  kDiv,
  kMax,
  kMin,
  kSqrt,
  kEq,
  kLt,
  kLe,
  kSelect,  // `a ? c : b`
  kAnd,
  kOr,
  kXor,
  kIntAdd,
  kIntSub,
  kIntMul,
  kIntEq,
  kIntLt,
  kFromInt,
  kFromUnsigned,
  kRoundToBfloat16,
  kRoundToFloat16,
  kPow,
  kExp,
  kExp2,
  kExpm1,
  kLog,
  kLog1p,
  kTanh,
  kCbrt,
  kFloor,
  kCeil,
  kCount,
};

struct Instruction {
  Op op;
  int32_t is_wide;  // whether it is for each element, and not for each row
  int32_t result, a, b, c;
};

// Registers are as long as a multiple of this many floats, and aligned to cache lines.
constexpr int64_t kChunk = 64;

struct Program {
  Span<Instruction> instructions;
  Span<Array> arrays;        // the table and its state; integers count as float32
  Span<Span<float>> shared;  // what `kTake` reads
  Span<float> scalars;       // the first registers
  int64_t block_rows = 0;
  int64_t register_floats = 0;  // for each of the others
  int64_t scratch_floats = 0;   // for all of them
};

}  // namespace sparse_optax
