// Runs a CUDA grid on the host, one thread block at a time and one coroutine a thread.
//
// A thread runs until it must wait, which is about the least fair schedule there is: a missing
// barrier shows as a wrong result.
#pragma once

#include <setjmp.h>
#include <ucontext.h>
#include <vector_types.h>

#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <stdexcept>
#include <vector>

inline uint3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;

namespace emulator {

constexpr int kStackBytes = 64 << 10;

// Work that the hardware does in the background. It happens as late as the program allows.
struct Deferred {
  std::vector<std::function<void()>> open;
  std::deque<std::vector<std::function<void()>>> committed;

  void commit() { committed.push_back(std::move(open)), open.clear(); }

  void await(size_t pending) {
    for (; committed.size() > pending; committed.pop_front()) {
      for (auto& work : committed.front()) work();
    }
  }
};

struct Thread {
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  jmp_buf resume;
  bool made = false, done = false;
  Deferred copies, mmas;
  int exchanges = 0;
};

struct Rendezvous {
  int arrived = 0, generation = 0;
};

struct Warp {
  Rendezvous rendezvous;
  alignas(16) uint8_t mailboxes[2][32 * 32];
};

inline Thread threads[1024];
inline Warp warps[32];
inline Rendezvous block, warpgroup;
inline jmp_buf scheduler;
inline std::function<void()> kernel;
inline uint64_t progress;
alignas(1024) inline uint8_t shared[228 << 10];

inline Thread& self() { return threads[threadIdx.x]; }

// Not swapcontext, which makes a system call each time.
inline void yield() {
  if (!_setjmp(self().resume)) _longjmp(scheduler, 1);
}

inline void meet(Rendezvous& rendezvous, int count) {
  const int generation = rendezvous.generation;
  ++progress;
  if (++rendezvous.arrived == count) rendezvous = {0, generation + 1};
  while (rendezvous.generation == generation) yield();
}

// Every lane's value, valid until the warp's next exchange but one.
template <class Value>
const Value* exchange(const Value& value) {
  static_assert(sizeof(Value) <= 32, "the value must fit a mailbox");
  Warp& warp = warps[threadIdx.x / 32];
  Value* values = reinterpret_cast<Value*>(warp.mailboxes[self().exchanges++ % 2]);
  values[threadIdx.x % 32] = value;
  meet(warp.rendezvous, 32);
  return values;
}

inline void thread_main() {
  for (;; yield()) {
    kernel();
    self().done = true;
    ++progress;
  }
}

__attribute__((noinline)) inline void resume(Thread& thread) {
  if (_setjmp(scheduler)) return;
  if (thread.made) _longjmp(thread.resume, 1);
  thread.made = true;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {thread.stack.get(), 0, kStackBytes};
  makecontext(&start, thread_main, 0);
  setcontext(&start);
}

inline void run_block(int shared_bytes) {
  // All ones is NaN in every float type.
  memset(shared, 0xFF, shared_bytes + 1024);
  for (unsigned i = 0; i < blockDim.x; ++i) {
    threads[i].done = false, threads[i].exchanges = 0;
    threads[i].copies = threads[i].mmas = {};
  }
  for (bool running = true; running;) {
    const uint64_t before = progress;
    running = false;
    for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) {
      for (uint64_t last = progress - 1; last != progress;) {
        last = progress;
        for (threadIdx.x = 32 * warp; threadIdx.x < 32 * warp + 32; ++threadIdx.x) {
          if (!self().done) running = true, resume(self());
        }
      }
    }
    if (running && progress == before) throw std::runtime_error("the thread block hangs");
  }
  for (int i = 0; i < 1024; ++i) {
    if (shared[shared_bytes + i] != 0xFF) throw std::runtime_error("a write past shared memory");
  }
}

inline void run_grid(dim3 blocks, int block_threads, int shared_bytes, std::function<void()> body) {
  gridDim = blocks, blockDim = dim3(block_threads), kernel = std::move(body);
  for (blockIdx.z = 0; blockIdx.z < blocks.z; ++blockIdx.z) {
    for (blockIdx.y = 0; blockIdx.y < blocks.y; ++blockIdx.y) {
      for (blockIdx.x = 0; blockIdx.x < blocks.x; ++blockIdx.x) run_block(shared_bytes);
    }
  }
}

}  // namespace emulator
