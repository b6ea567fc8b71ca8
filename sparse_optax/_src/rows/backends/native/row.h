// One listed row as a rule sees it: floats in, floats out.
#pragma once

#include "storage.h"

namespace sparse_optax {
namespace {

// `Policy` is the `FixedType` or `AnyType` of the table and of its full-width slots.
template <typename Policy>
class Row {
 public:
  // A vector's worth of the row's columns.
  template <typename L>
  class Columns {
   public:
    using Floats = typename L::Floats;
    using Lanes = L;

    Columns(const Row& row, int64_t column) : row_(row), column_(column) {}

    Floats Gradient() const { return row_.step_.scale * Read<Floats>(row_.gradient_ + column_); }

    Floats DecayedGradient(float weight_decay) const {
      if (weight_decay == 0 || !row_.step_.table.data) return Gradient();
      return Gradient() + weight_decay * row_.table_.template Load<L>(column_);
    }

    Floats Slot(int i) const { return row_.slots_[i].template Load<L>(column_); }
    void SetSlot(int i, Floats x) const { row_.slots_[i].template Store<L>(column_, x); }

    void Finish(Floats update) const {
      const Step& step = row_.step_;
      if (step.write_table) {
        Floats sum = row_.table_.template Load<L>(column_) + update;
        if (!step.stochastic && step.table.key == kPlain) {
          sum = row_.table_.template Overflow<L>(sum);
        }
        row_.table_.template Store<L>(column_, sum);
      }
      if (step.updates) Write(row_.update_ + column_, update);
    }

   private:
    const Row& row_;
    int64_t column_;
  };

  Row(const Step& step, uint32_t id, uint32_t position, const float* gradient)
      : step_(step),
        id_(id),
        gradient_(gradient),
        update_(step.updates ? step.updates + position * step.width : nullptr),
        table_(step.table, id_, step.stochastic),
        slots_{{step.slots[0], id_, step.stochastic}, {step.slots[1], id_, step.stochastic}} {}

  template <typename Visit>
  void Each(Visit visit) const {
    ForColumns(step_.width,
               [&](auto lanes, int64_t column) { visit(Columns<decltype(lanes)>(*this, column)); });
  }

  template <typename Of>
  float MeanSquare(Of of) const {
    const float sum = SumOfColumns(step_.width, [&](auto lanes, int64_t column) {
      const auto x = of(Columns<decltype(lanes)>(*this, column));
      return x * x;
    });
    return sum / static_cast<float>(Max<int64_t>(step_.width, 1));
  }

  // For a slot that holds one number per row.
  float RowSlot(int i) const {
    return StoredRow<AnyType>(step_.slots[i], id_).Load<Lanes<1>>(0)[0];
  }
  void SetRowSlot(int i, float x) const {
    StoredRow<AnyType>(step_.slots[i], id_, step_.stochastic)
        .Store<Lanes<1>>(0, Lanes<1>::Floats{x});
  }

 private:
  const Step& step_;
  uint32_t id_;
  const float* gradient_;
  float* update_;
  StoredRow<Policy> table_;
  StoredRow<Policy> slots_[kMaxSlots];
};

}  // namespace
}  // namespace sparse_optax
