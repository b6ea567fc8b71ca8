#include "huge_pages.h"

#if defined(__linux__)
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <fstream>
#include <map>
#include <mutex>
#include <string>
#include <utility>

namespace sparse_optax {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr uintptr_t kSmallPage = 4 << 10, kHugePage = 2 << 20;
constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older headers lack
// Moving memory takes seconds per gigabyte. So it is done in short turns, each
// followed by a pause this many times as long, for all arrays together.
constexpr Clock::duration kTurn = 1ms;
constexpr int kPausePerTurn = 7;
// An array that is not donated is new at each step. Only move one that was seen this often before.
constexpr int kStepsBeforeFirst = 2;
// Each array is gone over again after this long: a new array may have taken its address, or a
// forked child that shared its pages may have exited.
constexpr Clock::duration kBetweenSweeps = 30s;
constexpr size_t kMaxRemembered = 4096;

std::atomic<bool> is_enabled{false};

using Range = std::pair<uintptr_t, uintptr_t>;

Range WholePagesIn(char* data, int64_t bytes) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  return {(start + kHugePage - 1) & -kHugePage, (start + bytes) & -kHugePage};
}

// Errors are ignored, since a refusal only costs speed.
void Advise(Range range, int advice) {
  madvise(reinterpret_cast<void*>(range.first), range.second - range.first, advice);
}

// MADV_COLLAPSE ignores the system's setting, so we check it ourselves.
bool SystemAllowsHugePages() {
  std::string setting;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), setting);
  return !setting.empty() && setting.find("[never]") == std::string::npos;
}

// Moving a page that is untouched, or shared with a forked child, would add memory.
bool IsHeldAlone(int pagemap, uintptr_t huge_page) {
  constexpr uint64_t kPresentAndExclusive = 1ull << 63 | 1ull << 56;
  uint64_t pages[kHugePage / kSmallPage];
  const off_t offset = huge_page / kSmallPage * sizeof(uint64_t);
  return pread(pagemap, pages, sizeof(pages), offset) == sizeof(pages) &&
         std::all_of(std::begin(pages), std::end(pages), [](uint64_t page) {
           return (page & kPresentAndExclusive) == kPresentAndExclusive;
         });
}

// The progress of one pass that moves an array into huge pages.
struct Sweep {
  int sightings = 0;
  uintptr_t bytes_done = 0;
  Clock::time_point not_before;
};

class Mover {
 public:
  void TakeTurn(Range range) {
    // If another thread is moving pages, skip this turn rather than hold up the step.
    const std::unique_lock<std::mutex> lock(mutex_, std::try_to_lock);
    const Clock::time_point start = Clock::now();
    if (!lock || start < pause_ends_) return;
    if (sweeps_.size() > kMaxRemembered) sweeps_.clear();
    Sweep& sweep = sweeps_[range];
    if (start < sweep.not_before) return;
    if (sweep.sightings < kStepsBeforeFirst) {
      ++sweep.sightings;
      return;
    }

    // Opened anew each time, or a forked child would read its parent's page map.
    const int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    uintptr_t page = range.first + sweep.bytes_done;
    for (; page < range.second && Clock::now() - start < kTurn; page += kHugePage) {
      if (IsHeldAlone(pagemap, page)) Advise({page, page + kHugePage}, kCollapse);
    }
    if (pagemap >= 0) close(pagemap);

    const Clock::time_point end = Clock::now();
    pause_ends_ = end + kPausePerTurn * (end - start);
    sweep.bytes_done = page - range.first;
    if (page == range.second) sweep = {0, 0, end + kBetweenSweeps};
  }

 private:
  std::mutex mutex_;
  std::map<Range, Sweep> sweeps_;
  Clock::time_point pause_ends_;
};

}  // namespace

void UseHugePages(bool wanted) {
  is_enabled = wanted && sysconf(_SC_PAGESIZE) == kSmallPage && SystemAllowsHugePages();
}

void KeepInHugePages(char* data, int64_t bytes) {
  static Mover& mover = *new Mover;  // never freed, as steps may outlive `main`
  const Range range = WholePagesIn(data, bytes);
  if (is_enabled && range.first < range.second) mover.TakeTurn(range);
}

void FillWithHugePages(char* data, int64_t bytes) {
  const Range range = WholePagesIn(data, bytes);
  if (is_enabled && range.first < range.second) Advise(range, MADV_HUGEPAGE);
}

}  // namespace sparse_optax

#else

void sparse_optax::UseHugePages(bool) {}
void sparse_optax::KeepInHugePages(char*, int64_t) {}
void sparse_optax::FillWithHugePages(char*, int64_t) {}

#endif
