// Fused versions of the rules in `optimizers/`. Tests check that the two agree.
// `Hyper` lists a rule's hyperparameters in the order of its Python class.
#pragma once

#include "lanes.h"

namespace sparse_optax {
namespace {

template <typename V>
V Saturate(V x) {
  return Min(x, V{} + __FLT_MAX__);
}

// Zero for `x` where the gradient's `square` overflows, as in `base/numerics.py`.
template <typename V>
V UnlessOverflowed(V x, V square) {
  return square == __builtin_inff() ? 0.0f * x : x;
}

// `root + eps`, but infinite where that is zero, so that 0 / 0 gives no step.
template <typename V>
V Denominator(V root, float eps) {
  const V sum = root + eps;
  return sum == 0 ? V{} + __builtin_inff() : sum;
}

template <int kNumSlots, bool kPerRow = false>
struct WithSlots {
  static constexpr int kSlots = kNumSlots;
  static constexpr bool kLastSlotIsPerRow = kPerRow;
};

struct Add : WithSlots<0> {
  struct Hyper {};

  template <typename Row>
  static void Apply(const Hyper&, const Row& row) {
    row.Each([&](auto at) { at.Finish(at.Gradient()); });
  }
};

struct Sgd : WithSlots<0> {
  struct Hyper {
    float learning_rate, weight_decay;
  };

  template <typename Row>
  static void Apply(const Hyper& h, const Row& row) {
    row.Each([&](auto at) { at.Finish(-h.learning_rate * at.DecayedGradient(h.weight_decay)); });
  }
};

struct Momentum : WithSlots<1> {
  struct Hyper {
    float learning_rate, momentum, nesterov, weight_decay;
  };

  template <typename Row>
  static void Apply(const Hyper& h, const Row& row) {
    row.Each([&](auto at) {
      const auto push = h.learning_rate * at.DecayedGradient(h.weight_decay);
      const auto velocity = h.momentum * at.Slot(0) + push;
      at.SetSlot(0, velocity);
      at.Finish(-(h.nesterov != 0 ? h.momentum * velocity + push : velocity));
    });
  }
};

struct Adagrad : WithSlots<1> {
  struct Hyper {
    float scale, eps, decay, weight_decay;
  };

  template <typename Row>
  static void Apply(const Hyper& h, const Row& row) {
    row.Each([&](auto at) {
      const auto g = at.DecayedGradient(h.weight_decay);
      const auto sum = h.decay * at.Slot(0) + g * g;
      at.SetSlot(0, Saturate(sum));
      at.Finish(h.scale * g / Denominator(decltype(at)::Lanes::Sqrt(sum), h.eps));
    });
  }
};

struct RowwiseAdagrad : WithSlots<1, true> {
  struct Hyper {
    float scale, eps, weight_decay;
  };

  template <typename Row>
  static void Apply(const Hyper& h, const Row& row) {
    const auto gradient = [&](auto at) { return at.DecayedGradient(h.weight_decay); };
    const float sum = row.RowSlot(0) + row.MeanSquare(gradient);
    row.SetRowSlot(0, Saturate(sum));
    const float scale = h.scale / Denominator(__builtin_sqrtf(sum), h.eps);
    row.Each([&](auto at) { at.Finish(scale * gradient(at)); });
  }
};

struct AdamHyper {
  float scale, b1, one_minus_b1, b2, one_minus_b2, eps, adaptive;
};

struct Adam : WithSlots<2> {
  using Hyper = AdamHyper;

  template <typename Row>
  static void Apply(const Hyper& h, const Row& row) {
    row.Each([&](auto at) {
      const auto g = at.Gradient();
      const auto mu = UnlessOverflowed(h.b1 * at.Slot(0) + h.one_minus_b1 * g, g * g);
      const auto nu = h.b2 * at.Slot(1) + h.one_minus_b2 * (g * g);
      at.SetSlot(0, mu);
      at.SetSlot(1, Saturate(nu));
      const auto root = decltype(at)::Lanes::Sqrt(nu);
      at.Finish(h.adaptive != 0 ? h.scale * mu / Denominator(root, h.eps) : h.scale * mu);
    });
  }
};

struct RowwiseAdam : WithSlots<2, true> {
  using Hyper = AdamHyper;

  template <typename Row>
  static void Apply(const Hyper& h, const Row& row) {
    const float mean_square = row.MeanSquare([](auto at) { return at.Gradient(); });
    const float nu = h.b2 * row.RowSlot(1) + h.one_minus_b2 * mean_square;
    row.SetRowSlot(1, Saturate(nu));
    const float kept = UnlessOverflowed(1.0f, mean_square);
    const float scale = h.scale / Denominator(__builtin_sqrtf(nu), h.eps);
    row.Each([&](auto at) {
      const auto mu = kept * (h.b1 * at.Slot(0) + h.one_minus_b1 * at.Gradient());
      at.SetSlot(0, mu);
      at.Finish(scale * mu);
    });
  }
};

}  // namespace
}  // namespace sparse_optax
