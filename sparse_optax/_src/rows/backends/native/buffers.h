// XLA's buffers and threads as the operations take them, for `handlers.cc`.
#pragma once

#include <limits>
#include <stdexcept>
#include <string>

#include "huge_pages.h"
#include "operations.h"
#include "xla/ffi/api/ffi.h"

namespace sparse_optax {
namespace {

namespace ffi = xla::ffi;
using IdBuffer = ffi::Buffer<ffi::S32>;
using FloatBuffer = ffi::Buffer<ffi::F32>;
using WordBuffer = ffi::Buffer<ffi::U32>;

constexpr int64_t kMaxCount = std::numeric_limits<int32_t>::max();

const KernelSet& Kernels() {
  static const KernelSet& fastest = *SupportedKernels().back();
  return fastest;
}

void Require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

template <typename Body>
ffi::Error Guarded(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("sparse_optax kernel needs ") + error.what());
  } catch (const std::runtime_error& error) {
    return ffi::Error(ffi::ErrorCode::kFailedPrecondition, error.what());
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "sparse_optax is out of memory");
  }
}

Workers WorkersOf(ffi::ThreadPool& pool) {
  return {pool.num_threads(),
          [&pool](std::function<void()> work) { pool.Schedule(std::move(work)); }};
}

// A buffer seen as a matrix, whose rows are numbered over its first `row_axes` axes.
struct Matrix {
  explicit Matrix(const ffi::AnyBuffer& buffer, size_t row_axes = 1)
      : data(static_cast<char*>(buffer.untyped_data())), type(buffer.element_type()) {
    const auto dimensions = buffer.dimensions();
    Require(0 < row_axes && row_axes <= dimensions.size(), "arrays with an axis of rows");
    for (size_t axis = 0; axis < dimensions.size(); ++axis) {
      (axis < row_axes ? count : width) *= dimensions[axis];
    }
    // XLA reports one byte for its narrower types too, although it may pack them.
    Require(ffi::ByteWidth(type) > 1 || type == ffi::S8 || type == ffi::U8,
            "elements of whole bytes");
    row_bytes = width * static_cast<int64_t>(ffi::ByteWidth(type));
  }

  Array AsArray() const { return {data, count, row_bytes}; }

  bool Is(ffi::DataType of_type, int64_t with_count, int64_t with_width) const {
    return type == of_type && count == with_count && width == with_width;
  }

  char* data;
  ffi::DataType type;
  int64_t count = 1, width = 1, row_bytes;
};

Matrix InPlace(const Matrix& operand, const ffi::AnyBuffer& result) {
  const int64_t bytes = operand.count * operand.row_bytes;
  Require(static_cast<int64_t>(result.size_bytes()) == bytes &&
              (result.untyped_data() == operand.data || bytes == 0),
          "each written array aliased to its result");
  KeepInHugePages(operand.data, bytes);
  return operand;
}

// How many axes of `table` number its rows, given a list of such rows.
size_t RowAxes(const ffi::AnyBuffer& table, const ffi::AnyBuffer& rows) {
  return table.dimensions().size() + 1 - rows.dimensions().size();
}

Matrix Fresh(const ffi::AnyBuffer& result) {
  const Matrix rows(result);
  FillWithHugePages(rows.data, rows.count * rows.row_bytes);
  return rows;
}

Ids IdsOf(const IdBuffer& ids, int64_t num_rows) {
  const int64_t count = static_cast<int64_t>(ids.element_count());
  Require(count <= kMaxCount, "fewer than 2^31 ids");
  return {ids.typed_data(), count, num_rows};
}

ffi::AnyBuffer Nth(const ffi::RemainingArgs& operands, size_t i) {
  const auto buffer = operands.get<ffi::AnyBuffer>(i);
  Require(buffer.has_value(), "arrays as operands");
  return *buffer;
}

ffi::AnyBuffer Nth(const ffi::RemainingRets& results, size_t i) {
  auto buffer = results.get<ffi::AnyBuffer>(i);
  Require(buffer.has_value(), "arrays as results");
  return **buffer;
}

template <typename T>
Span<T> SpanOf(const T* data, size_t count) {
  return {data, static_cast<uint32_t>(count)};
}

Span<uint32_t> SpanOf(const WordBuffer& words) {
  return SpanOf(words.typed_data(), words.element_count());
}

}  // namespace
}  // namespace sparse_optax
