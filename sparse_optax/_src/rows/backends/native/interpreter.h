// Runs a `Program` on blocks of rows that fit in the L1 cache. The rows of the next block are
// prefetched between chunks, so that they arrive while this block is computed.
#pragma once

#include <math.h>

#include "prefetch.h"
#include "runs.h"

namespace sparse_optax {
namespace {

class Interpreter {
 public:
  Interpreter(const Step& step, Entries entries, const float* sums, float* scratch)
      : step_(step), program_(*step.program), entries_(entries), sums_(sums) {
    for (int64_t i = 0, used = 0; used < program_.scratch_floats; ++i) {
      registers_[i] = {scratch + used, i >= program_.num_short};
      used += i < program_.num_short ? kMaxChunk : program_.long_floats;
    }
    for (uint32_t i = 0; i < program_.scalars.count; ++i) {
      const auto value = Lanes<kLanes>::Bits{} + Read<uint32_t>(program_.scalars.data + i);
      for (int at = 0; at < kChunk; at += kLanes) Write(registers_[i].data + at, value);
    }
  }

  void Run() {
    const Instruction *begin = program_.instructions.data,
                      *end = begin + program_.instructions.count;
    int64_t num_wide = 1;
    for (const Instruction* x = begin; x < end; ++x) num_wide += x->is_wide && IsInRun(*x);
    // How many rows to prefetch for each instruction on a chunk, in 16.16 fixed point.
    const int64_t pace = (kChunk << 16) / (num_wide * Max<int64_t>(step_.width, 1)) + 1;
    for (first_ = 0; first_ < entries_.count; first_ += rows_) {
      rows_ = Min(program_.block_rows, entries_.count - first_);
      int64_t due = (first_ + rows_ + kLead) << 16;
      PrefetchUpTo(due >> 16);
      for (const Instruction* x = begin; x < end;) {
        Span<Instruction> run = {x, 0};
        for (; x < end && IsInRun(*x) && x->is_wide == run.data->is_wide; ++x) ++run.count;
        if (!run.count) {
          Execute(*x++);
        } else if (run.data->is_wide) {
          for (int64_t at = 0; at < rows_ * step_.width; at += kChunk) {
            PrefetchUpTo((due += pace * run.count) >> 16);
            RunChunk<kChunk / kLanes>(run, registers_, program_.row_of_element, step_.width, at);
          }
        } else {
          for (int64_t at = 0; at < rows_; at += 2 * kLanes) {
            RunChunk<2>(run, registers_, program_.row_of_element, step_.width, at);
          }
        }
      }
    }
  }

 private:
  static constexpr int64_t kChunk = 8 * kLanes, kLead = 4;
  static_assert(kChunk <= kMaxChunk);

  static bool IsInRun(const Instruction& x) { return x.op >= Op::kSpread; }

  void PrefetchUpTo(int64_t end) {
    for (; prefetched_ < Min<int64_t>(end, entries_.count); ++prefetched_) {
      const uint32_t row = entries_.rows[prefetched_], position = entries_.positions[prefetched_];
      if (!sums_) PrefetchRow(step_.values.data, ValueRow(step_, position), step_.values.row_bytes);
      for (uint32_t i = 0; i < program_.arrays.count; ++i) {
        const Array& array = program_.arrays.data[i];
        PrefetchRow(array.data, row, array.row_bytes);
      }
    }
  }

  int64_t Width(const Instruction& x) const { return x.is_wide ? step_.width : 1; }

  // For the functions of the C library, which take one number at a time.
  template <typename F>
  void PairByPair(const Instruction& x, F f) const {
    const Register result = registers_[x.result], a = registers_[x.a], b = registers_[x.b];
    for (int64_t i = 0, count = rows_ * Width(x); i < count; ++i) {
      result.data[i] = f(a.data[i * a.stride], b.data[i * b.stride]);
    }
  }
  void OneByOne(const Instruction& x, float (*f)(float)) const {
    PairByPair(x, [f](float a, float) { return f(a); });
  }

  template <typename RowOf>
  __attribute__((flatten)) void Load(const Instruction& x, const Array array, RowOf row_of) const {
    const int64_t width = Width(x);
    float* to = registers_[x.result].data;
    WithFixedType(array.type, [&](auto type) {
      for (int64_t i = first_, end = first_ + rows_; i < end; ++i, to += width) {
        Accumulate<false>(type, array, row_of(i), width, to);
      }
    });
  }

  __attribute__((flatten)) void LoadValues(const Instruction& x) const {
    Step step = step_;
    const uint32_t* positions = entries_.positions + first_;
    float* to = registers_[x.result].data;
    WithRowsOf(step.values, step.width, [&](auto type) {
      for (int64_t i = 0, count = rows_; i < count; ++i) {
        AccumulateValues<false>(type, step, positions[i], to + i * step.width);
      }
    });
  }

  template <typename RowOf>
  __attribute__((flatten)) void Store(const Instruction& x, const Array array, RowOf row_of) const {
    const int64_t width = Width(x);
    const float* from = registers_[x.a].data;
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
    const float* indices = registers_[x.a].data;
    float* to = registers_[x.result].data;
    for (int64_t i = 0, count = rows_; i < count; ++i) {
      to[i] = from.data[Min<int64_t>(Max(Read<int32_t>(indices + i), 0), from.count - 1)];
    }
  }

  __attribute__((flatten)) void Sum(const Instruction& x) const {
    const int64_t width = step_.width;
    const float* from = registers_[x.a].data;
    float* to = registers_[x.result].data;
    for (int64_t i = 0, count = rows_; i < count; ++i, from += width) {
      to[i] = SumOfColumns(width, [&](auto lanes, int64_t column) {
        return Read<typename decltype(lanes)::Floats>(from + column);
      });
    }
  }

  void Execute(const Instruction& x) const {
    const Entries entries = entries_;
    const auto listed = [entries](int64_t i) { return entries.rows[i]; };
    switch (x.op) {
      case Op::kLoadValues:
        if (sums_) return Load(x, Float32(sums_, step_.width), [](int64_t i) { return i; });
        return LoadValues(x);
      case Op::kLoad:
        return Load(x, program_.arrays.data[x.b], listed);
      case Op::kStore:
        return Store(x, program_.arrays.data[x.b], listed);
      case Op::kEmit:
        return Store(x, Float32(step_.updates, step_.update_width),
                     [entries](int64_t i) { return entries.positions[i]; });
      case Op::kTake:
        return Take(x);
      case Op::kSum:
        return Sum(x);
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
      default:
        return;
    }
  }

  const Step step_;
  const Program program_;
  const Entries entries_;
  const float* const sums_;
  Register registers_[kMaxRegisters];
  int64_t first_ = 0, rows_ = 0, prefetched_ = 0;
};

}  // namespace
}  // namespace sparse_optax
