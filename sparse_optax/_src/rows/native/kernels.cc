// The loops over rows. Compiled once per instruction set, as KERNEL_SET.
#include "kernels.h"

#include "prefetch.h"
#include "row.h"
#include "rules.h"

namespace sparse_optax {
namespace {

// Calls `use` with the `FixedType` of `type`.
template <typename Use>
void WithFixedType(Type type, Use use) {
  if (type == Type::kFloat32) return use(FixedType<Type::kFloat32>());
  if (type == Type::kBfloat16) return use(FixedType<Type::kBfloat16>());
  return use(FixedType<Type::kFloat16>());
}

// Sets `sum` to a row of `array`, or adds the row to it.
template <bool kAdd>
void Accumulate(const Array& array, int64_t row, int64_t width, float* sum) {
  WithFixedType(array.type, [&](auto policy) {
    const StoredRow<decltype(policy)> stored(array, row);
    ForColumns(width, [&](auto lanes, int64_t column) {
      auto x = stored.template Load<decltype(lanes)>(column);
      if constexpr (kAdd) x = Read<decltype(x)>(sum + column) + x;
      Write(sum + column, x);
    });
  });
}

// Walks the gradient's rows in the order of `groups`, prefetching as it goes.
class GradientReader {
 public:
  GradientReader(const Step& step, const Groups& groups, uint32_t distance)
      : step_(step), groups_(groups), distance_(distance), end_(groups.starts[groups.count]) {
    for (uint32_t entry = 0; entry < distance; ++entry) Prefetch(entry);
  }

  // The sum of a group's rows, in the order listed.
  const float* Sum(uint32_t group, float* scratch) const {
    const Array& values = step_.values;
    uint32_t entry = groups_.starts[group];
    const uint32_t end = groups_.starts[group + 1];
    Prefetch(entry + distance_);
    if (end == entry + 1 && values.type == Type::kFloat32) {
      return reinterpret_cast<const float*>(values.data + Source(entry) * values.row_bytes);
    }
    Accumulate<false>(values, Source(entry), step_.width, scratch);
    while (++entry < end) {
      Prefetch(entry + distance_);
      Accumulate<true>(values, Source(entry), step_.width, scratch);
    }
    return scratch;
  }

 private:
  int64_t Source(uint32_t entry) const {
    const uint32_t position = groups_.positions[entry];
    return step_.ids_per_value == 1 ? position : position / step_.ids_per_value;
  }

  void Prefetch(uint32_t entry) const {
    if (entry < end_) PrefetchRow(step_.values.data, Source(entry), step_.values.row_bytes);
  }

  const Step& step_;
  const Groups& groups_;
  uint32_t distance_, end_;
};

// `step` and `groups` are copies, so that the compiler knows no store changes them.
template <typename R, typename Policy>
__attribute__((flatten, noinline)) void StepRows(const Step step, const Groups groups,
                                                 float* scratch) {
  const auto hyper = Read<typename R::Hyper>(step.hyper);
  const uint32_t distance =
      PrefetchDistance(step.values.row_bytes + step.table.row_bytes +
                       step.slots[0].row_bytes + step.slots[1].row_bytes);
  const auto prefetch = [&](uint32_t group) {
    if (group >= groups.count) return;
    const int32_t row = groups.rows[group];
    PrefetchRow(step.table.data, row, step.table.row_bytes);
    for (int i = 0; i < R::kSlots; ++i) {
      PrefetchRow(step.slots[i].data, row, step.slots[i].row_bytes);
    }
  };

  const GradientReader gradients(step, groups, distance);
  for (uint32_t group = 0; group < distance; ++group) prefetch(group);
  for (uint32_t group = 0; group < groups.count; ++group) {
    prefetch(group + distance);
    const uint32_t position = groups.positions[groups.starts[group]];
    const float* gradient = gradients.Sum(group, scratch);
    R::Apply(hyper, Row<Policy>(step, groups.rows[group], gradient, position));
  }
}

template <typename R>
void RunRule(const Step& step, const Groups& groups, float* scratch) {
  const Type type = step.table.data ? step.table.type : step.slots[0].type;
  for (int i = 0; i < R::kSlots - R::kLastSlotIsPerRow; ++i) {
    if (step.slots[i].type != type) return StepRows<R, AnyType>(step, groups, scratch);
  }
  WithFixedType(type, [&](auto policy) {
    StepRows<R, decltype(policy)>(step, groups, scratch);
  });
}

template <typename R>
constexpr Rule Named(const char* name) {
  static_assert(sizeof(typename R::Hyper) <= sizeof(Step::hyper));
  return {name, sizeof(typename R::Hyper) / sizeof(float), R::kSlots, R::kLastSlotIsPerRow,
          RunRule<R>};
}

constexpr Rule kRules[] = {
    Named<Add>("add"),
    Named<Sgd>("sgd"),
    Named<Momentum>("momentum"),
    Named<Adagrad>("adagrad"),
    Named<RowwiseAdagrad>("rowwise_adagrad"),
    Named<Adam>("adam"),
    Named<RowwiseAdam>("rowwise_adam"),
};

__attribute__((flatten)) void Pool(const Pooling& shared, int64_t first_bag, int64_t end_bag) {
  const Pooling p = shared;
  const int64_t distance = PrefetchDistance(p.table.row_bytes), end = end_bag * p.bag_size;
  const auto is_listed = [&](int64_t i) { return p.ids[i] >= 0 && p.ids[i] < p.num_rows; };
  for (int64_t bag = first_bag; bag < end_bag; ++bag) {
    float* sum = p.sums + bag * p.width;
    for (int64_t column = 0; column < p.width; ++column) sum[column] = 0;
    for (int64_t i = bag * p.bag_size; i < (bag + 1) * p.bag_size; ++i) {
      if (i + distance < end && is_listed(i + distance)) {
        PrefetchRow(p.table.data, p.ids[i + distance], p.table.row_bytes);
      }
      if (is_listed(i)) Accumulate<true>(p.table, p.ids[i], p.width, sum);
    }
  }
}

}  // namespace

const KernelSet KERNEL_SET = {INSTRUCTION_SET, kRules, sizeof(kRules) / sizeof(Rule), Pool};

}  // namespace sparse_optax
