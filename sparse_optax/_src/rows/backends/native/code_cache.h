// Finding the machine code for a routine's IR. `machine_code.py` compiles and owns that code.
#pragma once

#include <cstddef>
#include <string_view>

#include "routine.h"

namespace sparse_optax {

// A packed routine starts with a key of this many characters, which stands for all the rest.
constexpr size_t kKeyLength = 32;

// Compiles a packed routine and calls `AddCode`. Returns false if it cannot.
using Loader = bool (*)(const char* packed, size_t size);

void SetLoader(Loader loader);
bool HasCode(std::string_view key);
void AddCode(std::string_view key, Code code);
// Forgets the code that has gone unused for longest, and returns it. Returns null if all is in use.
Code DropCode();

// Code that is not dropped while this object lives.
class CodeInUse {
 public:
  // Calls the loader if the code is missing. Throws std::runtime_error if that fails.
  explicit CodeInUse(std::string_view packed);
  CodeInUse(const CodeInUse&) = delete;
  ~CodeInUse();

  Code code() const;

  struct Entry;

 private:
  Entry* entry_;
};

}  // namespace sparse_optax
