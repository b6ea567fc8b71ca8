// The entry points for XLA. They check every operand before anything is written.
#include <cstring>
#include <limits>
#include <stdexcept>
#include <string>
#include <string_view>

#include "huge_pages.h"
#include "operations.h"
#include "xla/ffi/api/ffi.h"

namespace sparse_optax {
namespace {

namespace ffi = xla::ffi;
using IdBuffer = ffi::Buffer<ffi::S32>;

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
    Require(ffi::ByteWidth(type) > 1, "elements of at least two bytes");
    row_bytes = width * static_cast<int64_t>(ffi::ByteWidth(type));
  }

  Array AsFloats() const {
    Require(type == ffi::F32 || type == ffi::BF16 || type == ffi::F16,
            "float32, bfloat16 or float16 arrays");
    const Type storage = type == ffi::F32    ? Type::kFloat32
                         : type == ffi::BF16 ? Type::kBfloat16
                                             : Type::kFloat16;
    return {data, storage, row_bytes};
  }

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

const Kernel& KernelNamed(std::string_view name) {
  for (int i = 0; i < Kernels().count; ++i) {
    if (name == Kernels().all[i].name) return Kernels().all[i];
  }
  throw std::invalid_argument("the name of a kernel");
}

// `arrays` are the table, if there is one, and the slots. `results` are the ids
// and updates if `emit`, the table if `write_table`, and the slots.
ffi::Error StepImpl(ffi::ThreadPool pool, IdBuffer id_buffer, ffi::AnyBuffer value_buffer,
                    ffi::Buffer<ffi::F32> hyper, ffi::Buffer<ffi::U32> keys,
                    ffi::RemainingArgs arrays, ffi::RemainingRets results,
                    std::string_view kernel_name, bool unique, bool has_table, bool write_table,
                    bool emit) {
  return Guarded([&] {
    const Kernel& kernel = KernelNamed(kernel_name);
    const size_t num_slots = kernel.num_slots;
    Require(has_table || !write_table, "a table to write");
    Require(arrays.size() == has_table + num_slots, "one operand per slot");
    Require(results.size() == 2 * emit + write_table + num_slots, "one result per slot");
    Require(hyper.element_count() == size_t(kernel.num_hyper), "the rule's hyperparameters");
    Require(keys.element_count() == 0 || keys.element_count() == 1 + num_slots,
            "no keys, or one for the table and each slot");
    const auto is_per_row = [&](size_t i) {
      return kernel.last_slot_is_per_row && i + 1 == arrays.size();
    };
    const auto operand = [&](size_t i) {
      const auto buffer = arrays.get<ffi::AnyBuffer>(i);
      Require(buffer.has_value(), "arrays as operands");
      return Matrix(*buffer,
                    is_per_row(i) ? buffer->dimensions().size() : RowAxes(*buffer, value_buffer));
    };
    const auto result = [&](size_t i) {
      auto buffer = results.get<ffi::AnyBuffer>(i);
      Require(buffer.has_value(), "arrays as results");
      return **buffer;
    };

    const Matrix values(value_buffer);
    const Ids ids = IdsOf(id_buffer, arrays.empty() ? kMaxCount : operand(0).count);
    Require(ids.count == 0 || (values.count > 0 && ids.count % values.count == 0),
            "a row of values for every id");

    Step step;
    step.width = values.width;
    step.values = values.AsFloats();
    step.ids_per_value = ids.count ? static_cast<uint32_t>(ids.count / values.count) : 1;
    step.write_table = write_table;
    const uint32_t table_key = keys.element_count() ? keys.typed_data()[0] : kPlain;
    step.stochastic = table_key > kNearest;
    std::copy_n(hyper.typed_data(), kernel.num_hyper, step.hyper);
    if (has_table) {
      const Matrix table = operand(0);
      Require(table.width == values.width, "values as wide as the table");
      step.table = (write_table ? InPlace(table, result(2 * emit)) : table).AsFloats();
      step.table.key = table_key;
    }
    for (size_t i = 0; i < num_slots; ++i) {
      const Matrix slot = InPlace(operand(has_table + i), result(2 * emit + write_table + i));
      Require(
          slot.count == ids.num_rows && (is_per_row(has_table + i) || slot.width == values.width),
          "state of the table's shape");
      step.slots[i] = slot.AsFloats();
      if (step.stochastic) step.slots[i].key = keys.typed_data()[1 + i];
    }
    int32_t* updated_ids = nullptr;
    if (emit) {
      const Matrix new_ids(result(0)), updates = Fresh(result(1));
      Require(new_ids.Is(ffi::S32, ids.count, 1) && updates.Is(ffi::F32, ids.count, values.width),
              "an int32 id and a float32 update for every id");
      updated_ids = reinterpret_cast<int32_t*>(new_ids.data);
      step.updates = reinterpret_cast<float*>(updates.data);
    }
    RunStep(WorkersOf(pool), Kernels(), kernel, step, ids, unique, updated_ids);
  });
}

ffi::Error GatherImpl(ffi::ThreadPool pool, ffi::AnyBuffer table_buffer, IdBuffer id_buffer,
                      ffi::Result<ffi::AnyBuffer> result) {
  return Guarded([&] {
    const Matrix table(table_buffer, RowAxes(table_buffer, *result)), rows = Fresh(*result);
    const Ids ids = IdsOf(id_buffer, table.count);
    Require(rows.Is(table.type, ids.count, table.width), "a result row for every id");
    GatherRows(WorkersOf(pool), table.data, table.row_bytes, ids, rows.data);
  });
}

ffi::Error ScatterImpl(ffi::ThreadPool pool, ffi::AnyBuffer table_buffer, IdBuffer id_buffer,
                       ffi::AnyBuffer row_buffer, ffi::Result<ffi::AnyBuffer> result) {
  return Guarded([&] {
    const Matrix rows(row_buffer);
    const Matrix table = InPlace(Matrix(table_buffer, RowAxes(table_buffer, row_buffer)), *result);
    const Ids ids = IdsOf(id_buffer, table.count);
    Require(rows.Is(table.type, ids.count, table.width), "a table row for every id");
    ScatterRows(WorkersOf(pool), table.data, table.row_bytes, ids, rows.data);
  });
}

ffi::Error PoolImpl(ffi::ThreadPool pool, ffi::AnyBuffer table_buffer, ffi::BufferR2<ffi::S32> bags,
                    ffi::Result<ffi::AnyBuffer> result) {
  return Guarded([&] {
    const Matrix table(table_buffer), sums = Fresh(*result);
    Require(sums.Is(ffi::F32, bags.dimensions()[0], table.width), "a float32 row per bag");
    const Pooling pooling = {table.AsFloats(),     table.count,
                             table.width,          bags.typed_data(),
                             bags.dimensions()[1], reinterpret_cast<float*>(sums.data)};
    PoolRows(WorkersOf(pool), Kernels(), pooling, sums.count);
  });
}

auto BindTable() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<ffi::AnyBuffer>(); }

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(sparse_optax_step, StepImpl,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<IdBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .Arg<ffi::Buffer<ffi::U32>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<bool>("unique")
                                  .Attr<bool>("has_table")
                                  .Attr<bool>("write_table")
                                  .Attr<bool>("emit"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(sparse_optax_gather, GatherImpl,
                              BindTable().Arg<IdBuffer>().Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    sparse_optax_scatter, ScatterImpl,
    BindTable().Arg<IdBuffer>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(sparse_optax_pool, PoolImpl,
                              BindTable().Arg<ffi::BufferR2<ffi::S32>>().Ret<ffi::AnyBuffer>());

// `library.py` compares this with the sources beside it.
extern "C" const char* sparse_optax_source_hash() { return SOURCE_HASH; }

extern "C" void sparse_optax_use_huge_pages(bool wanted) { UseHugePages(wanted); }

extern "C" const char* sparse_optax_instruction_set() { return Kernels().instruction_set; }

#pragma GCC visibility pop

}  // namespace sparse_optax
