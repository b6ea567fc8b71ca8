// Asking Linux for huge pages, which XLA does not. Elsewhere these do nothing.
#pragma once

#include <cstdint>

namespace sparse_optax {

// Until this is called with true, the others do nothing.
void UseHugePages(bool wanted);

// For a table or its state, at each step: with small pages, every row that a step
// touches costs a walk of the page tables. Each call moves a small part at most, and
// only memory that this process already holds alone.
void KeepInHugePages(char* data, int64_t bytes);

// For a result that is about to be filled. XLA maps large ones afresh for each
// call, and with small pages the faults cost more than the work.
void FillWithHugePages(char* data, int64_t bytes);

}  // namespace sparse_optax
