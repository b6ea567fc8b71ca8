// The entry points for XLA. They check every operand before anything is written.
#include <optional>
#include <string_view>
#include <vector>

#include "bound_routine.h"
#include "buffers.h"
#include "key_index.h"

namespace sparse_optax {
namespace {

// An operand with a number for each id, or null if it is a scalar, which stands for none.
template <ffi::DataType kType>
auto* PerId(const ffi::Buffer<kType>& buffer, int64_t count) {
  const bool is_given = buffer.dimensions().size() > 0;
  Require(!is_given || buffer.element_count() == size_t(count), "a number for every id");
  return is_given ? buffer.typed_data() : nullptr;
}

// `results` are the ids and their updates if the rule `emits` them, and then the stored arrays that
// it writes, from `first_written` on. `sum_code` is empty if no id repeats.
ffi::Error StepImpl(ffi::ThreadPool pool, IdBuffer id_buffer, ffi::AnyBuffer value_buffer,
                    IdBuffer bags, FloatBuffer weights, WordBuffer scalars,
                    ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view code,
                    Sizes sizes, std::string_view sum_code, Sizes sum_sizes, int64_t first_written,
                    int64_t num_idle, bool emits, int64_t row_axes) {
  return Guarded([&] {
    BoundRoutine rule(code, sizes);
    const std::vector<Matrix> arrays = rule.Matrices(operands, row_axes);
    const bool has_table = rule.num_stored() && !arrays.empty();
    const Ids ids = IdsOf(id_buffer, has_table ? arrays[0].count : kMaxCount);
    const Matrix values(value_buffer);
    const int64_t num_given = ids.count - num_idle;
    Require(0 <= num_idle && 0 <= num_given, "no more idle ids than ids");
    Step step;
    step.gradient = {ids,
                     sum_code.empty(),
                     num_given,
                     values.AsArray(),
                     values.width,
                     reinterpret_cast<const uint32_t*>(PerId(bags, num_given)),
                     PerId(weights, num_given)};
    Require(num_given == 0 || (0 < values.count && values.count <= kMaxCount &&
                               (step.gradient.bags || num_given % values.count == 0)),
            "a row of values for every id");
    if (emits) {
      const Matrix new_ids(Nth(results, 0)), updates = Fresh(Nth(results, 1));
      Require(new_ids.Is(ffi::S32, ids.count, 1) && updates.count == ids.count,
              "an int32 id and an update for every id");
      step.updated_ids = reinterpret_cast<int32_t*>(new_ids.data);
      step.updates = updates.AsArray();
    }
    step.rule = rule.On(arrays, values.AsArray(), step.updates, SpanOf(scalars));
    for (size_t i = 2 * emits, written = first_written; i < results.size(); ++i, ++written) {
      Require(written < rule.num_stored(), "a stored array for each result");
      InPlace(arrays[written], Nth(results, i));
    }
    std::optional<BoundRoutine> sum;
    if (!sum_code.empty()) {
      step.sum = sum.emplace(sum_code, sum_sizes).On({values}, {}, {{}, 0, 4 * values.width}, {});
    }
    RunStep(WorkersOf(pool), Kernels(), step);
  });
}

// With `is_sum`, each bag is a row of the matrix of ids, unless `offsets` says where bags start.
ffi::Error ReadImpl(ffi::ThreadPool pool, IdBuffer id_buffer, IdBuffer offsets, FloatBuffer weights,
                    WordBuffer scalars, ffi::RemainingArgs operands,
                    ffi::Result<ffi::AnyBuffer> result, std::string_view code, Sizes sizes,
                    bool is_sum, int64_t row_axes) {
  return Guarded([&] {
    BoundRoutine routine(code, sizes);
    const std::vector<Matrix> arrays = routine.Matrices(operands, row_axes);
    Require(routine.num_stored() && !arrays.empty(), "a table to read");
    const Ids ids = IdsOf(id_buffer, arrays[0].count);
    const Array output = Fresh(*result).AsArray();
    const bool is_ragged = is_sum && offsets.dimensions().size() > 0;
    const auto shape = id_buffer.dimensions();
    Require(!is_sum || is_ragged || shape.size() == 2, "offsets or a matrix of ids");
    const int64_t num_bags = is_ragged ? offsets.element_count() : is_sum ? shape[0] : ids.count;
    Require(output.count == num_bags && num_bags <= kMaxCount, "a result row for every bag");
    ReadRows(WorkersOf(pool),
             {routine.On(arrays, {}, output, SpanOf(scalars)), ids, output, is_sum,
              is_ragged ? offsets.typed_data() : nullptr, PerId(weights, ids.count)});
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

KeyIndex IndexOf(const Matrix& slots, const Matrix& heads) {
  Require(0 < slots.count && slots.count <= kMaxCount && slots.Is(ffi::U32, slots.count, 4) &&
              heads.Is(ffi::U32, slots.count, 1),
          "a slot and a head for every row");
  return {reinterpret_cast<Slot*>(slots.data), reinterpret_cast<uint32_t*>(heads.data),
          static_cast<uint32_t>(slots.count)};
}

// The data of a buffer that has a `T` for each of `count` keys.
template <typename T>
T* PerKey(const ffi::AnyBuffer& buffer, int64_t count) {
  Require(count <= kMaxCount && buffer.size_bytes() == count * sizeof(T), "an entry for every key");
  return static_cast<T*>(buffer.untyped_data());
}

ffi::Error FindImpl(ffi::ThreadPool pool, ffi::AnyBuffer slots, ffi::AnyBuffer heads,
                    ffi::AnyBuffer keys, ffi::Result<ffi::AnyBuffer> rows) {
  return Guarded([&] {
    const int64_t count = Matrix(keys).count;
    FindKeys(WorkersOf(pool), IndexOf(Matrix(slots), Matrix(heads)), PerKey<Key>(keys, count),
             count, PerKey<int32_t>(*rows, count));
  });
}

// The data of a buffer that has a `T` for each row, or null if the buffer is empty.
template <typename T>
const T* PerRow(const ffi::AnyBuffer& buffer, const KeyIndex& index) {
  if (buffer.size_bytes() == 0) return nullptr;
  Require(buffer.size_bytes() >= index.capacity * sizeof(T), "an entry for every row");
  return static_cast<const T*>(buffer.untyped_data());
}

// `results` are the first three operands, updated in place, and then an `Insertion`'s results.
ffi::Error InsertImpl(ffi::ThreadPool pool, ffi::AnyBuffer slots, ffi::AnyBuffer heads,
                      ffi::AnyBuffer counters, ffi::AnyBuffer keys, ffi::AnyBuffer free,
                      ffi::AnyBuffer pinned, ffi::RemainingRets results, bool evicts,
                      uint32_t time_mask) {
  return Guarded([&] {
    const auto result = [&](size_t i) { return Nth(results, i); };
    const KeyIndex index =
        IndexOf(InPlace(Matrix(slots), result(0)), InPlace(Matrix(heads), result(1)));
    Require(InPlace(Matrix(counters), result(2)).Is(ffi::U32, 3, 1), "three counters");
    const int64_t count = Matrix(keys).count;
    InsertKeys(
        WorkersOf(pool), index, *static_cast<Counters*>(counters.untyped_data()),
        {PerKey<Key>(keys, count), count, evicts, time_mask, PerKey<int32_t>(result(3), count),
         PerKey<int32_t>(result(4), count), PerKey<Key>(result(5), count),
         PerRow<uint32_t>(free, index), PerRow<uint8_t>(pinned, index)});
  });
}

auto BindIds() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<IdBuffer>(); }

auto BindTable() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<ffi::AnyBuffer>(); }

auto BindIndex() { return BindTable().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>(); }

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(sparse_optax_step, StepImpl,
                              BindIds()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<IdBuffer>()
                                  .Arg<FloatBuffer>()
                                  .Arg<WordBuffer>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("code")
                                  .Attr<Sizes>("sizes")
                                  .Attr<std::string_view>("sum_code")
                                  .Attr<Sizes>("sum_sizes")
                                  .Attr<int64_t>("first_written")
                                  .Attr<int64_t>("num_idle")
                                  .Attr<bool>("emits")
                                  .Attr<int64_t>("row_axes"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(sparse_optax_read, ReadImpl,
                              BindIds()
                                  .Arg<IdBuffer>()
                                  .Arg<FloatBuffer>()
                                  .Arg<WordBuffer>()
                                  .RemainingArgs()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<std::string_view>("code")
                                  .Attr<Sizes>("sizes")
                                  .Attr<bool>("is_sum")
                                  .Attr<int64_t>("row_axes"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(sparse_optax_gather, GatherImpl,
                              BindTable().Arg<IdBuffer>().Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    sparse_optax_scatter, ScatterImpl,
    BindTable().Arg<IdBuffer>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(sparse_optax_find, FindImpl, BindIndex().Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(sparse_optax_insert, InsertImpl,
                              BindIndex()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .RemainingRets()
                                  .Attr<bool>("evicts")
                                  .Attr<uint32_t>("time_mask"));

// `library.py` compares this with the sources beside it.
extern "C" const char* sparse_optax_source_hash() { return SOURCE_HASH; }

extern "C" void sparse_optax_use_huge_pages(bool wanted) { UseHugePages(wanted); }

extern "C" const char* sparse_optax_instruction_set() { return Kernels().instruction_set; }

// For `machine_code.py`.
extern "C" void sparse_optax_set_loader(Loader loader) { SetLoader(loader); }

extern "C" bool sparse_optax_has_code(const char* key) { return HasCode(key); }

extern "C" void sparse_optax_add_code(const char* key, Code code) { AddCode(key, code); }

extern "C" Code sparse_optax_drop_code() { return DropCode(); }

#pragma GCC visibility pop

}  // namespace sparse_optax
