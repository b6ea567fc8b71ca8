// Any rule as a short program, which `encoding.py` writes and `interpreter.h` runs.
// The interpreter takes a *block* of rows at a time. Consecutive arithmetic instructions form a
// *run*, which goes over the block one *chunk* of a few vectors at a time.
// Like `kernels.h`, this holds plain data only.
#pragma once

#include "kernels.h"

namespace sparse_optax {

// In the order of `OPS` in `registers.py`. A register holds 32 bits for each element of
// a block of rows, or for each row. True is all ones.
enum class Op : int32_t {
  // Each of these goes over a whole block. `b` names the array, if there is one.
  kLoadValues,
  kLoad,
  kStore,
  kEmit,
  kTake,  // looks `a` up in a shared vector
  kSum,   // of each row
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
  // The operations from here on can be part of a run.
  kSpread,  // from each row to its elements
  kAdd,
  kSub,
  kMul,
  kDiv,
  kMulAdd,     // `a * b + c`, rounded twice
  kMulAddMul,  // `a * b + c * d`, rounded three times
  kMax,
  kMin,
  kSqrt,
  kEq,
  kLt,
  kLe,
  kSelect,    // `a ? c : b`
  kSelectEq,  // `a == b ? d : c`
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
  kCount,
};

// Within a run, the previous result stays in CPU registers. As `a`, this reads that result. As
// `result`, it says that the value need not be stored.
constexpr int32_t kLastResult = -1;

struct Instruction {
  Op op;
  int32_t is_wide;  // whether it is for each element, and not for each row
  int32_t result, a, b, c, d;
};

// The most floats in a chunk. A register holds whole chunks, and is aligned to a cache line.
constexpr int64_t kMaxChunk = 128;
constexpr int64_t kMaxRegisters = 256;

// The first `num_short` registers are short: they hold one chunk, of a scalar or of a value that
// only one run needs. The others are long, and hold a whole block.
struct Program {
  Span<Instruction> instructions;
  Span<Array> arrays;        // the table and its state; integers count as float32
  Span<Span<float>> shared;  // what `kTake` reads
  Span<float> scalars;
  int64_t num_short = 0;
  int64_t block_rows = 0;
  int64_t long_floats = 0;                  // the size of a long register
  int64_t scratch_floats = 0;               // the size of all registers together
  const int32_t* row_of_element = nullptr;  // the row of each float of a long register
};

}  // namespace sparse_optax
