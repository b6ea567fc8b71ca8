#include "huge_pages.h"

#if defined(__linux__)
#include <sys/mman.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <mutex>
#include <string>
#include <utility>

namespace sparse_optax {
namespace {

constexpr uintptr_t kHugePage = 2 << 20;
constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older headers lack
// Moving memory takes a second or two per gigabyte, so no step moves more.
constexpr uintptr_t kMaxBytesPerStep = 1 << 30;
// An array that is not donated is a new one at each step, though perhaps at an old
// address. So we wait to see it again, and then check on it only now and then.
constexpr uint64_t kStepsBeforeFirst = 2, kStepsBetween = 64;
constexpr size_t kMaxRemembered = 4096;

using Range = std::pair<uintptr_t, uintptr_t>;

Range WholePagesIn(char* data, int64_t bytes) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  return {(start + kHugePage - 1) & -kHugePage, (start + bytes) & -kHugePage};
}

// A refusal only costs speed.
void Advise(Range range, int advice) {
  madvise(reinterpret_cast<void*>(range.first), range.second - range.first, advice);
}

// MADV_COLLAPSE itself ignores this setting.
bool SystemAllowsHugePages() {
  std::string setting;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), setting);
  return !setting.empty() && setting.find("[never]") == std::string::npos;
}

uint64_t CountSighting(Range range) {
  static std::mutex mutex;
  static auto& sightings = *new std::map<Range, uint64_t>;  // steps may outlive `main`
  const std::lock_guard<std::mutex> lock(mutex);
  if (sightings.size() > kMaxRemembered) sightings.clear();
  return sightings[range]++;
}

}  // namespace

void KeepInHugePages(char* data, int64_t bytes) {
  static const bool allowed = SystemAllowsHugePages();
  const Range range = WholePagesIn(data, bytes);
  if (!allowed || range.first >= range.second) return;
  const uint64_t sighting = CountSighting(range);
  if (sighting % kStepsBetween != kStepsBeforeFirst) return;
  const uint64_t num_pieces = (range.second - range.first - 1) / kMaxBytesPerStep + 1;
  const uintptr_t start = range.first + sighting / kStepsBetween % num_pieces * kMaxBytesPerStep;
  Advise({start, std::min(range.second, start + kMaxBytesPerStep)}, kCollapse);
}

void FillWithHugePages(char* data, int64_t bytes) {
  const Range range = WholePagesIn(data, bytes);
  if (range.first < range.second) Advise(range, MADV_HUGEPAGE);
}

}  // namespace sparse_optax

#else

void sparse_optax::KeepInHugePages(char*, int64_t) {}
void sparse_optax::FillWithHugePages(char*, int64_t) {}

#endif
