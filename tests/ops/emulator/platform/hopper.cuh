// kernels/platform/hopper.cuh for the host, from the PTX manual.
#pragma once

#include <platform/device.cuh>

namespace laguna {

struct Barrier {
  int32_t bytes;
  uint16_t arrivals : 15, phase : 1, missing;

  void initialise(int count) { *this = {0, uint16_t(count), 0, uint16_t(count)}; }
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

  void arrive_after_copies() {
    commit_copies();
    await_copies<0>();
    arrive();
  }

  void await(int parity) {
    while (phase == parity) emulator::yield();
  }
};

inline void copy_bulk(void* target, const void* source, int bytes, Barrier& barrier) {
  memcpy(target, source, bytes);
  barrier.receive(bytes);
}

constexpr auto copy_bulk_streaming = copy_bulk;

inline void fence_bulk_copies() {}

inline void sync_warpgroup() { emulator::meet(emulator::warpgroup, 128); }

inline bool elect_one() {
  __syncwarp();
  return threadIdx.x % 32 == 0;
}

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

inline uint32_t describe_rows(const void* rows) { return shared_address(rows) >> 4; }

template <class Sum>
void clear(Sum (&sums)[4]) {
  memset(sums, 0, sizeof sums);
}

template <int kRowBytes, class Sum, int kGroups>
void warpgroup_mma(Sum (&sums)[kGroups][4], const uint32_t (&a)[4], uint32_t description) {
  constexpr bool kInt8 = std::is_same_v<Sum, int>;
  constexpr int kDepth = kInt8 ? 32 : 16;
  Sum rows[2][kDepth];
  const Fragments* lanes = emulator::exchange(Fragments{{a[0], a[1], a[2], a[3]}});
  if constexpr (kInt8) operand_rows<int8_t>(rows, lanes);
  else operand_rows(rows, lanes);
  emulator::self().mmas.open.push_back([&sums, rows, description] {
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int column = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      for (int k = 0; k < kDepth; ++k) {
        // The swizzle folds address bits from 7 up into those from 4 up.
        const int address = description * 16 + column * kRowBytes + k * 32 / kDepth;
        const uint8_t* bytes = emulator::shared + (address ^ (address >> 3 & (kRowBytes - 16)));
        const Sum b = kInt8 ? Sum(int8_t(*bytes)) : Sum(half_value(*reinterpret_cast<const uint16_t*>(bytes)));
        sums[i / 2][i % 2] += rows[0][k] * b;
        sums[i / 2][2 + i % 2] += rows[1][k] * b;
      }
    }
  });
}

}  // namespace laguna
