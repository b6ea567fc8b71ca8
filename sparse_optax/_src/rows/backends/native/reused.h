// Scratch space, which each thread keeps from step to step. It grows with the ids, never a table.
#pragma once

#include <cstdint>
#include <vector>

namespace sparse_optax {

// Keeps its largest size, and its contents as it grows.
template <typename T>
class Reused {
 public:
  T* AtLeast(int64_t size) {
    if (static_cast<int64_t>(items_.size()) < size) items_.resize(size);
    return items_.data();
  }

  // Returns room that starts at a cache line.
  T* Aligned(int64_t size) {
    constexpr uintptr_t kLine = 64;
    T* start = AtLeast(size + kLine / sizeof(T));
    return start + -reinterpret_cast<uintptr_t>(start) % kLine / sizeof(T);
  }

 private:
  std::vector<T> items_;
};

}  // namespace sparse_optax
