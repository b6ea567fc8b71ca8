#include "code_cache.h"

#include <pthread.h>

#include <atomic>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

namespace sparse_optax {

struct CodeInUse::Entry {
  Code code = nullptr;
  uint64_t last_use = 0;
  std::atomic<int> users{0};
};

namespace {

struct Cache {
  std::mutex mutex;
  std::map<std::string, CodeInUse::Entry, std::less<>> entries;
  uint64_t clock = 0;
  std::atomic<Loader> loader{nullptr};
};

Cache& TheCache() {
  static Cache& cache = []() -> Cache& {
    // A forked child has none of the other threads, so none may hold the mutex then.
    const auto unlock = [] { TheCache().mutex.unlock(); };
    pthread_atfork([] { TheCache().mutex.lock(); }, unlock, unlock);
    return *new Cache;  // never freed, as steps may outlive `main`
  }();
  return cache;
}

CodeInUse::Entry* StartUsing(std::string_view key) {
  Cache& cache = TheCache();
  const std::lock_guard<std::mutex> lock(cache.mutex);
  const auto found = cache.entries.find(key);
  if (found == cache.entries.end()) return nullptr;
  found->second.last_use = ++cache.clock;
  ++found->second.users;
  return &found->second;
}

}  // namespace

void SetLoader(Loader loader) { TheCache().loader = loader; }

bool HasCode(std::string_view key) {
  CodeInUse::Entry* entry = StartUsing(key);
  if (entry) --entry->users;
  return entry;
}

void AddCode(std::string_view key, Code code) {
  Cache& cache = TheCache();
  const std::lock_guard<std::mutex> lock(cache.mutex);
  CodeInUse::Entry& entry = cache.entries[std::string(key)];
  entry.code = code;
  entry.last_use = ++cache.clock;
}

Code DropCode() {
  Cache& cache = TheCache();
  const std::lock_guard<std::mutex> lock(cache.mutex);
  const auto none = cache.entries.end();
  auto oldest = none;
  for (auto it = cache.entries.begin(); it != none; ++it) {
    if (it->second.users) continue;
    if (oldest == none || it->second.last_use < oldest->second.last_use) oldest = it;
  }
  if (oldest == none) return nullptr;
  const Code code = oldest->second.code;
  cache.entries.erase(oldest);
  return code;
}

CodeInUse::CodeInUse(std::string_view packed) {
  // Another thread may drop the code again before this one starts to use it.
  while (!(entry_ = StartUsing(packed.substr(0, kKeyLength)))) {
    const Loader loader = TheCache().loader;
    if (loader && loader(packed.data(), packed.size())) continue;
    throw std::runtime_error(
        "sparse_optax cannot load the code of this step, which another version of it compiled. "
        "Compile the step again from its Python function.");
  }
}

CodeInUse::~CodeInUse() { --entry_->users; }

Code CodeInUse::code() const { return entry_->code; }

}  // namespace sparse_optax
