// The memory traffic of a step and nothing else: for each id, read its gradient,
// and read and write its row of every array. Repeats race, which is harmless here.
#include <cstdint>

extern "C" void touch_rows(float* const* arrays, const int64_t* widths, int num_arrays,
                           const int32_t* ids, int64_t count, const float* values) {
  constexpr int64_t kAhead = 16;
#pragma omp parallel for schedule(static)
  for (int64_t i = 0; i < count; ++i) {
    const int64_t next = ids[i + kAhead < count ? i + kAhead : i];
    const float* value = values + i * widths[0];
    for (int a = 0; a < num_arrays; ++a) {
      const int64_t width = widths[a];
      for (int64_t c = 0; c < width; c += 16) __builtin_prefetch(arrays[a] + next * width + c);
      float* row = arrays[a] + ids[i] * width;
#pragma omp simd
      for (int64_t c = 0; c < width; ++c) row[c] += value[c];
    }
  }
}
