// The threads of a GPU as fibers, for `emulated_gpu.py`. Warps run in a shuffled order. Within
// one, a thread runs until it ends or must wait, and then any other that is able to goes on.
#include <stdint.h>
#include <stdlib.h>
#include <ucontext.h>

enum { kWarp = 32, kStackBytes = 1 << 16 };
typedef void (*Kernel)(void** addresses);

typedef struct {
  ucontext_t context;
  int has_ended;
  uint32_t awaited;  // the threads that it is waiting for, itself included; 0 if it can run
  int partner;
  float offered, received;
} Thread;

typedef struct {
  Kernel kernel;
  void** addresses;
  int block, first_thread, running;
  const char* fault;
  ucontext_t scheduler;
  Thread threads[kWarp];
  char stacks[kWarp][kStackBytes];
} Warp;

static __thread Warp* warp;

int thread_index(void) { return warp->first_thread + warp->running; }
int block_index(void) { return warp->block; }

void check_alignment(const char* address, int bytes) {
  if ((uintptr_t)address % bytes) warp->fault = "an access is not aligned";
}

float shuffle(uint32_t mask, float value, int flipped_bits, int last_lane) {
  Thread* own = &warp->threads[warp->running];
  own->partner = warp->running ^ flipped_bits;
  if (last_lane != kWarp - 1 || !(mask >> warp->running & mask >> own->partner & 1)) {
    warp->fault = "a shuffle reaches outside its mask";
  }
  own->awaited = mask;
  own->offered = value;
  swapcontext(&own->context, &warp->scheduler);
  return own->received;
}

void wait_for(uint32_t mask) { shuffle(mask, 0, 0, kWarp - 1); }

static void RunThread(void) {
  warp->kernel(warp->addresses);
  warp->threads[warp->running].has_ended = 1;
}

// Lets the threads of `mask` go on, if all of them are waiting with that mask.
static void Release(uint32_t mask) {
  for (int i = 0; i < kWarp; ++i) {
    if (mask >> i & 1 && warp->threads[i].awaited != mask) return;
  }
  for (int i = 0; i < kWarp; ++i) {
    if (!(mask >> i & 1)) continue;
    warp->threads[i].received = warp->threads[warp->threads[i].partner].offered;
    warp->threads[i].awaited = 0;
  }
}

static void RunWarp(unsigned* seed) {
  for (int i = 0; i < kWarp; ++i) {
    Thread* own = &warp->threads[i];
    own->has_ended = own->awaited = 0;
    own->context.uc_stack = (stack_t){.ss_sp = warp->stacks[i], .ss_size = kStackBytes};
    own->context.uc_link = &warp->scheduler;
    makecontext(&own->context, RunThread, 0);
  }
  while (!warp->fault) {
    int able[kWarp], num_able = 0, num_ended = 0;
    for (int i = 0; i < kWarp; ++i) {
      num_ended += warp->threads[i].has_ended;
      if (!warp->threads[i].has_ended && !warp->threads[i].awaited) able[num_able++] = i;
    }
    if (!num_able) {
      if (num_ended < kWarp) warp->fault = "threads wait for one that will never come";
      return;
    }
    Thread* own = &warp->threads[warp->running = able[rand_r(seed) % num_able]];
    swapcontext(&warp->scheduler, &own->context);
    Release(own->awaited);
  }
}

// Returns what went wrong, or null.
const char* launch(Kernel kernel, void** addresses, int num_blocks, int threads_per_block,
                   unsigned seed) {
  if (num_blocks < 1) return "a launch needs a block";
  const int per_block = threads_per_block / kWarp, num_warps = num_blocks * per_block;
  int* order = malloc(num_warps * sizeof(int));
  for (int i = 0; i < num_warps; ++i) {
    const int other = rand_r(&seed) % (i + 1);
    order[i] = order[other];
    order[other] = i;
  }
  warp = calloc(1, sizeof(Warp));
  warp->kernel = kernel;
  warp->addresses = addresses;
  for (int i = 0; i < kWarp; ++i) getcontext(&warp->threads[i].context);
  for (int i = 0; i < num_warps && !warp->fault; ++i) {
    warp->block = order[i] / per_block;
    warp->first_thread = order[i] % per_block * kWarp;
    RunWarp(&seed);
  }
  const char* fault = warp->fault;
  free(warp);
  free(order);
  return fault;
}
