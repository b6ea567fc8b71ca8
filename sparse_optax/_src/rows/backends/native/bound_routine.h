// Checking a call's buffers against its routine, for `handlers.cc`.
#pragma once

#include <string_view>
#include <vector>

#include "buffers.h"
#include "code_cache.h"

namespace sparse_optax {
namespace {

using Sizes = ffi::Span<const int64_t>;

// A routine with its operands, which are checked against those that it was compiled for.
class BoundRoutine {
 public:
  // `sizes` has the routine's scratch bytes, its entries ahead, and its numbers of scalars and of
  // shared vectors. Then come the bytes in a row of its gradient, its output and each stored array.
  BoundRoutine(std::string_view packed, Sizes sizes) : code_(packed), sizes_(sizes) {
    Require(sizes.size() >= kFirstStored, "the sizes of its routine");
  }

  size_t num_stored() const { return sizes_.size() - kFirstStored; }

  Routine On(const std::vector<Matrix>& operands, const Array& gradient, const Array& output,
             Span<uint32_t> scalars) {
    Require(operands.size() == num_stored() + sizes_[kNumShared] &&
                scalars.count >= sizes_[kNumScalars],
            "the operands of its routine");
    Require(gradient.row_bytes == sizes_[kGradient] && output.row_bytes == sizes_[kOutput],
            "rows as wide as its routine's");
    for (size_t i = 0; i < operands.size(); ++i) {
      const Array& array = arrays_.emplace_back(operands[i].AsArray());
      if (i < num_stored()) {
        Require(array.count == operands[0].count && array.row_bytes == sizes_[kFirstStored + i],
                "state of the table's shape");
      } else {
        Require(array.row_bytes == 4 && 0 < array.count && array.count <= kMaxCount,
                "shared vectors of 32-bit numbers");
      }
    }
    return {code_.code(),
            sizes_[kScratch],
            sizes_[kAhead],
            SpanOf(arrays_.data(), num_stored()),
            arrays_.data() + num_stored(),
            scalars.data};
  }

  // Views the stored arrays, and then the shared vectors.
  std::vector<Matrix> Matrices(const ffi::RemainingArgs& operands, int64_t row_axes) const {
    std::vector<Matrix> matrices;
    for (size_t i = 0; i < operands.size(); ++i) {
      matrices.emplace_back(Nth(operands, i), i < num_stored() ? row_axes : 1);
    }
    return matrices;
  }

 private:
  enum : size_t { kScratch, kAhead, kNumScalars, kNumShared, kGradient, kOutput, kFirstStored };

  const CodeInUse code_;
  const Sizes sizes_;
  std::vector<Array> arrays_;
};

}  // namespace
}  // namespace sparse_optax
