// The loops over rows. Compiled once per instruction set, as KERNEL_SET.
#include "kernels.h"

#include <initializer_list>
#include <type_traits>

#include "grouping.h"
#include "interpreter.h"
#include "prefetch.h"
#include "row.h"
#include "rules.h"

namespace sparse_optax {
namespace {

// Calls `visit(i)` for each `i` below `count`, and `prefetch(i)` well before that.
template <typename Prefetch, typename Visit>
void ForEntries(uint32_t count, int64_t bytes, Prefetch prefetch, Visit visit) {
  const uint32_t distance = Min(PrefetchDistance(bytes), count);
  for (uint32_t i = 0; i < distance; ++i) prefetch(i);
  for (uint32_t i = 0; i < count; ++i) {
    if (i + distance < count) prefetch(i + distance);
    visit(i);
  }
}

// Each kernel copies its arguments, so that the compiler knows no store changes them.
__attribute__((flatten)) void SumRepeats(const Step& shared, const Repeats& shared_repeats,
                                         float* sums) {
  Step step = shared;
  const Repeats repeats = shared_repeats;
  const Array& values = step.values;
  const auto for_each = [&](Entries own, auto visit) {
    const auto prefetch = [&](uint32_t i) {
      PrefetchRow(values.data, ValueRow(step, own.positions[i]), values.row_bytes);
    };
    ForEntries(own.count, values.row_bytes, prefetch, visit);
  };
  const Entries firsts = repeats.firsts, later = repeats.later;
  WithRowsOf(step.values, step.width, [&](auto type) {
    for_each(firsts, [&](uint32_t i) {
      AccumulateValues<false>(type, step, firsts.positions[i], sums + i * step.width);
    });
    for_each(later, [&](uint32_t i) {
      AccumulateValues<true>(type, step, later.positions[i], sums + later.rows[i] * step.width);
    });
  });
}

// What is known of a step at compile time, which removes branches. `kUsual` writes the table,
// rounds stochastically and returns no updates. `kPlain` is also all float32, in rows of whole
// cache lines.
enum class Kind { kAny, kUsual, kPlain };

template <typename R, typename Policy, Kind kKind>
__attribute__((flatten, noinline)) void StepRows(Step step, Entries entries, const float* sums,
                                                 float* scratch) {
  if constexpr (kKind != Kind::kAny) {
    step.write_table = true;
    if constexpr (!std::is_same_v<Policy, FixedType<Type::kFloat32>>) step.stochastic = true;
    step.updates = nullptr;
  }
  if constexpr (kKind == Kind::kPlain) {
    step.width = AsWholeLines(step.width);
    const auto show = [](Array& array, int64_t width) {
      array.type = Type::kFloat32;
      array.row_bytes = 4 * width;
    };
    show(step.values, step.width);
    show(step.table, step.width);
    for (int i = 0; i < R::kSlots; ++i) {
      show(step.slots[i], R::kLastSlotIsPerRow && i + 1 == R::kSlots ? 1 : step.width);
    }
  }
  const auto hyper = Read<typename R::Hyper>(step.hyper);
  const Array& values = step.values;
  const auto prefetch = [&](uint32_t i) {
    if (!sums) PrefetchRow(values.data, ValueRow(step, entries.positions[i]), values.row_bytes);
    PrefetchRow(step.table.data, entries.rows[i], step.table.row_bytes);
    for (int slot = 0; slot < R::kSlots; ++slot) {
      PrefetchRow(step.slots[slot].data, entries.rows[i], step.slots[slot].row_bytes);
    }
  };
  const auto gradient = [&](uint32_t i) -> const float* {
    if (sums) return sums + i * step.width;
    const uint32_t position = entries.positions[i];
    if (values.type == Type::kFloat32 && !step.weights) {
      return reinterpret_cast<const float*>(values.data) + ValueRow(step, position) * step.width;
    }
    WithFixedType(values.type,
                  [&](auto type) { AccumulateValues<false>(type, step, position, scratch); });
    return scratch;
  };
  const int64_t bytes =
      values.row_bytes + step.table.row_bytes + step.slots[0].row_bytes + step.slots[1].row_bytes;
  ForEntries(entries.count, bytes, prefetch, [&](uint32_t i) {
    R::Apply(hyper, Row<Policy>(step, entries.rows[i], entries.positions[i], gradient(i)));
  });
}

template <typename R>
void RunRule(const Step& step, Entries rows, const float* sums, float* scratch) {
  const Type type = step.table.data ? step.table.type : step.slots[0].type;
  for (int i = 0; i < R::kSlots - R::kLastSlotIsPerRow; ++i) {
    if (step.slots[i].type == type) continue;
    return StepRows<R, AnyType, Kind::kAny>(step, rows, sums, scratch);
  }
  const bool is_usual =
      step.write_table && !step.updates && (step.stochastic || type == Type::kFloat32);
  bool is_plain = is_usual && IsWholeLines(step.width);
  for (Type own : {type, step.values.type, step.slots[0].type, step.slots[1].type})
    is_plain &= own == Type::kFloat32;
  if (is_plain)
    return StepRows<R, FixedType<Type::kFloat32>, Kind::kPlain>(step, rows, sums, scratch);
  WithFixedType(type, [&](auto policy) {
    using Policy = decltype(policy);
    (is_usual ? StepRows<R, Policy, Kind::kUsual> : StepRows<R, Policy, Kind::kAny>)(step, rows,
                                                                                     sums, scratch);
  });
}

template <typename R>
constexpr Kernel Named(const char* name) {
  static_assert(sizeof(typename R::Hyper) <= sizeof(Step::hyper));
  return {name, sizeof(typename R::Hyper) / sizeof(float), R::kSlots, R::kLastSlotIsPerRow,
          RunRule<R>};
}

constexpr Kernel kKernels[] = {
    Named<Add>("add"),
    Named<Sgd>("sgd"),
    Named<Momentum>("momentum"),
    Named<Adagrad>("adagrad"),
    Named<RowwiseAdagrad>("rowwise_adagrad"),
    Named<Adam>("adam"),
    Named<RowwiseAdam>("rowwise_adam"),
};

void RunProgram(const Step& step, Entries rows, const float* sums, float* scratch) {
  Interpreter(step, rows, sums, scratch).Run();
}

int64_t StartOf(const Pooling& p, int64_t bag) {
  if (!p.offsets.data) return bag * p.bag_size;
  if (bag == p.offsets.count) return p.ids.count;
  return Min<int64_t>(Max(p.offsets.data[bag], 0), p.ids.count);
}

__attribute__((flatten)) void Pool(const Pooling& shared, int64_t first_bag, int64_t end_bag) {
  Pooling p = shared;
  const int64_t distance = PrefetchDistance(p.table.row_bytes), end = StartOf(p, end_bag);
  const auto prefetch = [&](int64_t at) {
    if (at < end && IsListed(p.ids, at))
      PrefetchRow(p.table.data, p.ids.data[at], p.table.row_bytes);
  };
  for (int64_t ahead = 0; ahead < distance; ++ahead) prefetch(StartOf(p, first_bag) + ahead);
  WithRowsOf(p.table, p.width, [&](auto type) {
    for (int64_t bag = first_bag; bag < end_bag; ++bag) {
      float* sum = p.sums + bag * p.width;
      ForColumns(p.width, [&](auto lanes, int64_t column) {
        Write(sum + column, typename decltype(lanes)::Floats{});
      });
      for (int64_t i = StartOf(p, bag), next = StartOf(p, bag + 1); i < next; ++i) {
        prefetch(i + distance);
        if (!IsListed(p.ids, i)) continue;
        Accumulate<true>(type, p.table, p.ids.data[i], p.width, sum, p.weights, i);
      }
    }
  });
}

}  // namespace

const KernelSet KERNEL_SET = {INSTRUCTION_SET, kKernels,      sizeof(kKernels) / sizeof(Kernel),
                              RunProgram,      SumRepeats,    Pool,
                              SelectPart,      SelectSingles, FindRepeats};

}  // namespace sparse_optax
