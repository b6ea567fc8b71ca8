// The loops over rows. Compiled once per instruction set, as KERNEL_SET.
#include "kernels.h"

#include <type_traits>

#include "interpreter.h"
#include "prefetch.h"
#include "row.h"
#include "rules.h"

namespace sparse_optax {
namespace {

// Calls `visit(i)` for each entry, and `prefetch(entry)` well before that.
template <typename Prefetch, typename Visit>
void ForEntries(Span<Entry> entries, int64_t bytes, Prefetch prefetch, Visit visit) {
  const uint32_t distance = Min(PrefetchDistance(bytes), entries.count);
  for (uint32_t i = 0; i < distance; ++i) prefetch(entries.data[i]);
  for (uint32_t i = 0; i < entries.count; ++i) {
    if (i + distance < entries.count) prefetch(entries.data[i + distance]);
    visit(i);
  }
}

// Each kernel copies its arguments, so that the compiler knows no store changes them.
__attribute__((flatten)) void SumRepeats(const Step& shared, const Repeats& shared_repeats,
                                         float* sums) {
  const Step step = shared;
  const Repeats repeats = shared_repeats;
  const Array& values = step.values;
  const auto prefetch = [&](Entry entry) {
    PrefetchRow(values.data, ValueRow(step, entry), values.row_bytes);
  };
  WithFixedType(values.type, [&](auto type) {
    ForEntries(repeats.firsts, values.row_bytes, prefetch, [&](uint32_t i) {
      const int64_t from = ValueRow(step, repeats.firsts.data[i]);
      Accumulate<false>(type, values, from, step.width, sums + i * step.width);
    });
    ForEntries(repeats.later, values.row_bytes, prefetch, [&](uint32_t i) {
      const Entry entry = repeats.later.data[i];
      const int64_t from = ValueRow(step, entry);
      Accumulate<true>(type, values, from, step.width, sums + entry.row * step.width);
    });
  });
}

// The usual step writes the table, rounds stochastically and emits nothing. It is
// compiled apart, without the branches for the others.
template <typename R, typename Policy, bool kIsUsual>
__attribute__((flatten, noinline)) void StepRows(Step step, Span<Entry> entries, const float* sums,
                                                 float* scratch) {
  if constexpr (kIsUsual) {
    step.write_table = true;
    if constexpr (!std::is_same_v<Policy, FixedType<Type::kFloat32>>) step.stochastic = true;
    step.updates = nullptr;
  }
  const auto hyper = Read<typename R::Hyper>(step.hyper);
  const Array& values = step.values;
  const auto prefetch = [&](Entry entry) {
    if (!sums) PrefetchRow(values.data, ValueRow(step, entry), values.row_bytes);
    PrefetchRow(step.table.data, entry.row, step.table.row_bytes);
    for (int i = 0; i < R::kSlots; ++i) {
      PrefetchRow(step.slots[i].data, entry.row, step.slots[i].row_bytes);
    }
  };
  const auto gradient = [&](uint32_t i) -> const float* {
    if (sums) return sums + i * step.width;
    const int64_t from = ValueRow(step, entries.data[i]);
    if (values.type == Type::kFloat32) {
      return reinterpret_cast<const float*>(values.data + from * values.row_bytes);
    }
    WithFixedType(values.type,
                  [&](auto type) { Accumulate<false>(type, values, from, step.width, scratch); });
    return scratch;
  };
  const int64_t bytes =
      values.row_bytes + step.table.row_bytes + step.slots[0].row_bytes + step.slots[1].row_bytes;
  ForEntries(entries, bytes, prefetch,
             [&](uint32_t i) { R::Apply(hyper, Row<Policy>(step, entries.data[i], gradient(i))); });
}

template <typename R>
void RunRule(const Step& step, Span<Entry> rows, const float* sums, float* scratch) {
  const Type type = step.table.data ? step.table.type : step.slots[0].type;
  for (int i = 0; i < R::kSlots - R::kLastSlotIsPerRow; ++i) {
    if (step.slots[i].type == type) continue;
    return StepRows<R, AnyType, false>(step, rows, sums, scratch);
  }
  const bool is_usual =
      step.write_table && !step.updates && (step.stochastic || type == Type::kFloat32);
  WithFixedType(type, [&](auto policy) {
    using Policy = decltype(policy);
    (is_usual ? StepRows<R, Policy, true> : StepRows<R, Policy, false>)(step, rows, sums, scratch);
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

void RunProgram(const Step& step, Span<Entry> rows, const float* sums, float* scratch) {
  Interpreter(step, rows, sums, scratch).Run();
}

__attribute__((flatten)) void Pool(const Pooling& shared, int64_t first_bag, int64_t end_bag) {
  const Pooling p = shared;
  const int64_t distance = PrefetchDistance(p.table.row_bytes), end = end_bag * p.bag_size;
  const auto is_listed = [&](int64_t i) { return p.ids[i] >= 0 && p.ids[i] < p.num_rows; };
  WithFixedType(p.table.type, [&](auto type) {
    for (int64_t bag = first_bag; bag < end_bag; ++bag) {
      float* sum = p.sums + bag * p.width;
      ForColumns(p.width, [&](auto lanes, int64_t column) {
        Write(sum + column, typename decltype(lanes)::Floats{});
      });
      for (int64_t i = bag * p.bag_size; i < (bag + 1) * p.bag_size; ++i) {
        if (i + distance < end && is_listed(i + distance)) {
          PrefetchRow(p.table.data, p.ids[i + distance], p.table.row_bytes);
        }
        if (is_listed(i)) Accumulate<true>(type, p.table, p.ids[i], p.width, sum);
      }
    }
  });
}

}  // namespace

const KernelSet KERNEL_SET = {INSTRUCTION_SET, kKernels,   sizeof(kKernels) / sizeof(Kernel),
                              RunProgram,      SumRepeats, Pool};

}  // namespace sparse_optax
