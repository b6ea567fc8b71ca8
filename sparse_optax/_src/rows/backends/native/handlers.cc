// The entry points for XLA. They check every operand before anything is written.
#include <string_view>
#include <vector>

#include "buffers.h"
#include "key_index.h"

namespace sparse_optax {
namespace {

const Kernel& KernelNamed(std::string_view name) {
  for (int i = 0; i < Kernels().count; ++i) {
    if (name == Kernels().all[i].name) return Kernels().all[i];
  }
  throw std::invalid_argument("the name of a kernel");
}

// An operand with a number for each id, or null if it is a scalar, which stands for none.
template <ffi::DataType kType>
auto* PerId(const ffi::Buffer<kType>& buffer, const Ids& ids) {
  const bool is_given = buffer.dimensions().size() > 0;
  Require(!is_given || buffer.element_count() == size_t(ids.count), "a number for every id");
  return is_given ? buffer.typed_data() : nullptr;
}

Step StepOn(const Matrix& values, const Ids& ids, const IdBuffer& bags,
            const FloatBuffer& weights) {
  Step step;
  step.width = values.width;
  step.values = values.AsFloats();
  step.bags = reinterpret_cast<const uint32_t*>(PerId(bags, ids));
  step.weights = PerId(weights, ids);
  if (ids.count == 0) return step;
  Require(values.count > 0 && (step.bags || ids.count % values.count == 0),
          "a row of values for every id");
  if (!step.bags) step.inverse_length = InverseOf(ids.count / values.count);
  step.last_value_row = static_cast<uint32_t>(std::min(values.count, kMaxCount) - 1);
  return step;
}

// Makes `step` write its updates, of `width` floats each, to the second result. Returns the first
// result, which is for their ids.
int32_t* Emit(Step& step, const Ids& ids, int64_t width, const ffi::RemainingRets& results) {
  const Matrix new_ids(Nth(results, 0)), updates = Fresh(Nth(results, 1));
  Require(new_ids.Is(ffi::S32, ids.count, 1) && updates.Is(ffi::F32, ids.count, width),
          "an int32 id and a float32 update for every id");
  step.updates = reinterpret_cast<float*>(updates.data);
  step.update_width = width;
  return reinterpret_cast<int32_t*>(new_ids.data);
}

// `hyper` may end with a scale for the gradient. `arrays` are the table, if there is one, and the
// slots. `results` are the ids and updates if `emit`, the table if `write_table`, and the slots.
ffi::Error StepImpl(ffi::ThreadPool pool, IdBuffer id_buffer, ffi::AnyBuffer value_buffer,
                    IdBuffer bags, FloatBuffer weights, FloatBuffer hyper,
                    ffi::Buffer<ffi::U32> keys, ffi::RemainingArgs arrays,
                    ffi::RemainingRets results, std::string_view kernel_name, bool unique,
                    bool has_table, bool write_table, bool emit) {
  return Guarded([&] {
    const Kernel& kernel = KernelNamed(kernel_name);
    const size_t num_slots = kernel.num_slots;
    Require(has_table || !write_table, "a table to write");
    Require(arrays.size() == has_table + num_slots, "one operand per slot");
    Require(results.size() == 2 * emit + write_table + num_slots, "one result per slot");
    const bool has_scale = hyper.element_count() == size_t(kernel.num_hyper + 1);
    Require(has_scale || hyper.element_count() == size_t(kernel.num_hyper),
            "the rule's hyperparameters");
    Require(keys.element_count() == 1 + num_slots, "a key for the table and each slot");
    const auto is_per_row = [&](size_t i) {
      return kernel.last_slot_is_per_row && i + 1 == arrays.size();
    };
    const auto operand = [&](size_t i) {
      const ffi::AnyBuffer buffer = Nth(arrays, i);
      return Matrix(buffer,
                    is_per_row(i) ? buffer.dimensions().size() : RowAxes(buffer, value_buffer));
    };
    const auto result = [&](size_t i) { return Nth(results, i); };

    const Matrix values(value_buffer);
    const Ids ids = IdsOf(id_buffer, arrays.empty() ? kMaxCount : operand(0).count);
    Step step = StepOn(values, ids, bags, weights);
    step.write_table = write_table;
    const uint32_t table_key = keys.typed_data()[0];
    step.stochastic = table_key > kNearest;
    std::copy_n(hyper.typed_data(), kernel.num_hyper, step.hyper);
    if (has_scale) step.scale = hyper.typed_data()[kernel.num_hyper];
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
    int32_t* updated_ids = emit ? Emit(step, ids, step.width, results) : nullptr;
    RunStep(WorkersOf(pool), Kernels(), kernel.run, step, ids, unique, updated_ids);
  });
}

// Returns how many registers `program` uses.
int64_t CheckRegisters(const Program& program) {
  int64_t count = program.num_short;
  Require(program.scalars.count <= count && count <= kMaxRegisters, "room for the scalars");
  const auto use = [&](int32_t index, int64_t lowest) {
    Require(lowest <= index && index < kMaxRegisters, "valid registers");
    count = std::max(count, int64_t{index} + 1);
  };
  for (const Instruction& x : program.instructions) {
    Require(static_cast<uint32_t>(x.op) < static_cast<uint32_t>(Op::kCount), "known operations");
    const bool is_in_run = x.op >= Op::kSpread, is_load = x.op <= Op::kLoad;
    const bool reads_rows = (!is_load && x.op <= Op::kSum) || x.op == Op::kSpread;
    use(x.result, is_in_run ? kLastResult : program.num_short);
    use(x.a, reads_rows ? program.num_short : is_in_run ? kLastResult : 0);
    for (int32_t index : {x.op <= Op::kTake ? 0 : x.b, x.c, x.d}) use(index, 0);
  }
  return count;
}

// `operands` are the table and its slots, and then the shared vectors. `keys` has an unused entry,
// and then a rounding key for the table and each slot. `results` are the ids and updates that the
// program emits, if any, and then the arrays that it stores, in the order of its instructions.
ffi::Error ProgramImpl(ffi::ThreadPool pool, IdBuffer id_buffer, ffi::AnyBuffer value_buffer,
                       IdBuffer bags, FloatBuffer weights, ffi::Buffer<ffi::U32> scalars,
                       ffi::Buffer<ffi::U32> keys, ffi::RemainingArgs operands,
                       ffi::RemainingRets results, ffi::Span<const int32_t> code, int64_t num_short,
                       bool unique, int64_t row_axes) {
  return Guarded([&] {
    const Matrix values(value_buffer);
    std::vector<Matrix> stored;
    std::vector<Array> arrays;
    std::vector<Span<float>> shared;
    for (size_t i = 0; i + 1 < keys.element_count(); ++i) {
      const Matrix& array = stored.emplace_back(Nth(operands, i), row_axes);
      Require(array.count == stored[0].count, "state of the table's shape");
      arrays.push_back(array.AsNumbers());
      arrays.back().key = keys.typed_data()[i + 1];
    }
    for (size_t i = stored.size(); i < operands.size(); ++i) {
      const Matrix vector(Nth(operands, i));
      Require(vector.row_bytes == 4 && 0 < vector.count && vector.count <= kMaxCount,
              "shared vectors of 32-bit numbers");
      shared.push_back(SpanOf(reinterpret_cast<const float*>(vector.data), vector.count));
    }
    constexpr size_t kWords = sizeof(Instruction) / sizeof(int32_t);
    Require(code.size() && code.size() % kWords == 0, "whole instructions");
    Program program = {
        SpanOf(reinterpret_cast<const Instruction*>(code.begin()), code.size() / kWords),
        SpanOf(arrays.data(), arrays.size()), SpanOf(shared.data(), shared.size()),
        SpanOf(reinterpret_cast<const float*>(scalars.typed_data()), scalars.element_count()),
        num_short};
    const std::vector<int32_t> layout = LayOut(program, CheckRegisters(program), values.width);

    const Ids ids = IdsOf(id_buffer, stored.empty() ? kMaxCount : stored[0].count);
    Step step = StepOn(values, ids, bags, weights);
    step.program = &program;
    int32_t* updated_ids = nullptr;
    size_t next_result = 0;
    for (const Instruction& x : program.instructions) {
      const int64_t width = x.is_wide ? step.width : 1;
      if (x.op == Op::kLoadValues) Require(width == step.width, "values of their own width");
      if (x.op == Op::kTake) Require(size_t(x.b) < shared.size(), "a vector to take from");
      if (x.op == Op::kLoad || x.op == Op::kStore) {
        Require(size_t(x.b) < stored.size() && stored[x.b].width == width,
                "state of the table's shape");
      }
      if (x.op == Op::kStore) InPlace(stored[x.b], Nth(results, next_result++));
      if (x.op == Op::kEmit) {
        Require(next_result == 0, "to emit once, before it stores");
        updated_ids = Emit(step, ids, width, results);
        next_result = 2;
      }
    }
    Require(next_result == results.size(), "one result for each array that it writes");
    RunStep(WorkersOf(pool), Kernels(), Kernels().run_program, step, ids, unique, updated_ids);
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

// Each bag is a row of the matrix of ids, unless `offsets` is a vector that says where bags start.
ffi::Error PoolImpl(ffi::ThreadPool pool, ffi::AnyBuffer table_buffer, IdBuffer id_buffer,
                    IdBuffer offsets, FloatBuffer weights, ffi::Result<ffi::AnyBuffer> result) {
  return Guarded([&] {
    const Matrix table(table_buffer), sums = Fresh(*result);
    const bool is_ragged = offsets.dimensions().size() > 0;
    const auto shape = id_buffer.dimensions();
    Require(is_ragged || shape.size() == 2, "offsets or a matrix of ids");
    Require(sums.Is(ffi::F32, is_ragged ? offsets.element_count() : shape[0], table.width) &&
                sums.count <= kMaxCount,
            "a float32 row per bag");
    Pooling pooling = {table.AsFloats(), table.width, IdsOf(id_buffer, table.count),
                       is_ragged ? 0 : shape[1], reinterpret_cast<float*>(sums.data)};
    if (is_ragged) pooling.offsets = SpanOf(offsets.typed_data(), offsets.element_count());
    pooling.weights = PerId(weights, pooling.ids);
    PoolRows(WorkersOf(pool), Kernels(), pooling, sums.count);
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

// `results` are the first three operands, updated in place, and then an `Insertion`'s results.
ffi::Error InsertImpl(ffi::ThreadPool pool, ffi::AnyBuffer slots, ffi::AnyBuffer heads,
                      ffi::AnyBuffer counters, ffi::AnyBuffer keys, ffi::RemainingRets results,
                      bool evicts, uint32_t time_mask) {
  return Guarded([&] {
    const auto result = [&](size_t i) { return Nth(results, i); };
    const KeyIndex index =
        IndexOf(InPlace(Matrix(slots), result(0)), InPlace(Matrix(heads), result(1)));
    Require(InPlace(Matrix(counters), result(2)).Is(ffi::U32, 3, 1), "three counters");
    const int64_t count = Matrix(keys).count;
    InsertKeys(
        WorkersOf(pool), index, *static_cast<Counters*>(counters.untyped_data()),
        {PerKey<Key>(keys, count), count, evicts, time_mask, PerKey<int32_t>(result(3), count),
         PerKey<int32_t>(result(4), count), PerKey<Key>(result(5), count)});
  });
}

auto BindGradient() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Arg<IdBuffer>()
      .Arg<ffi::AnyBuffer>()
      .Arg<IdBuffer>()
      .Arg<FloatBuffer>();
}

auto BindTable() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<ffi::AnyBuffer>(); }

auto BindIndex() { return BindTable().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>(); }

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(sparse_optax_step, StepImpl,
                              BindGradient()
                                  .Arg<FloatBuffer>()
                                  .Arg<ffi::Buffer<ffi::U32>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<bool>("unique")
                                  .Attr<bool>("has_table")
                                  .Attr<bool>("write_table")
                                  .Attr<bool>("emit"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(sparse_optax_program, ProgramImpl,
                              BindGradient()
                                  .Arg<ffi::Buffer<ffi::U32>>()
                                  .Arg<ffi::Buffer<ffi::U32>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<ffi::Span<const int32_t>>("code")
                                  .Attr<int64_t>("num_short")
                                  .Attr<bool>("unique")
                                  .Attr<int64_t>("row_axes"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(sparse_optax_gather, GatherImpl,
                              BindTable().Arg<IdBuffer>().Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    sparse_optax_scatter, ScatterImpl,
    BindTable().Arg<IdBuffer>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    sparse_optax_pool, PoolImpl,
    BindTable().Arg<IdBuffer>().Arg<IdBuffer>().Arg<FloatBuffer>().Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(sparse_optax_find, FindImpl, BindIndex().Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    sparse_optax_insert, InsertImpl,
    BindIndex().Arg<ffi::AnyBuffer>().RemainingRets().Attr<bool>("evicts").Attr<uint32_t>(
        "time_mask"));

// `library.py` compares this with the sources beside it.
extern "C" const char* sparse_optax_source_hash() { return SOURCE_HASH; }

extern "C" void sparse_optax_use_huge_pages(bool wanted) { UseHugePages(wanted); }

extern "C" const char* sparse_optax_instruction_set() { return Kernels().instruction_set; }

#pragma GCC visibility pop

}  // namespace sparse_optax
