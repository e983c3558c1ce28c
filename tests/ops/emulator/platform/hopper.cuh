// kernels/platform/hopper.cuh for the host, from the PTX manual.
#pragma once

#include <platform/device.cuh>

namespace laguna {

struct Barrier {
  int32_t bytes;
  uint8_t arrivals, missing, phase;

  void initialise(int count) { *this = {0, uint8_t(count), uint8_t(count), 0}; }
  void arrive() { arrive_expecting(0); }

  void arrive_expecting(int expected) {
    --missing;
    receive(-expected);
  }

  void receive(int count) {
    ++emulator::progress;
    bytes -= count;
    if (missing == 0 && bytes == 0) missing = arrivals, phase ^= 1;
  }

  void await(int parity) {
    while (phase == parity) emulator::yield();
  }
};

inline void copy_bulk(void* target, const void* source, int bytes, Barrier& barrier) {
  memcpy(target, source, bytes);
  barrier.receive(bytes);
}

inline bool elect_one() { return threadIdx.x % 32 == 0; }

template <int>
void shrink_registers() {}
template <int>
void grow_registers() {}
template <class Value>
void pin(Value&) {}

inline void begin_mmas() {}
inline void commit_mmas() { emulator::self().mmas.commit(); }

template <int kPending>
void await_mmas() {
  emulator::self().mmas.await(kPending);
  __syncwarp();
}

inline uint64_t describe_rows(const void* rows) { return shared_address(rows) >> 4; }

template <int kGroups>
void warpgroup_mma(float (&sums)[kGroups][4], const uint32_t (&a)[4], uint64_t description) {
  float rows[2][16];
  operand_rows(rows, emulator::exchange(Fragments{{a[0], a[1], a[2], a[3]}}));
  emulator::self().mmas.open.push_back([&sums, rows, description] {
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int column = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      for (int k = 0; k < 16; ++k) {
        const int address = description * 16 + column * 128 + 2 * k;
        const float b = half_value(*reinterpret_cast<uint16_t*>(emulator::shared + (address ^ (address >> 3 & 0x70))));
        sums[i / 2][i % 2] += rows[0][k] * b;
        sums[i / 2][2 + i % 2] += rows[1][k] * b;
      }
    }
  });
}

}  // namespace laguna
