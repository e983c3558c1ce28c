// kernels/platform/device.cuh and CUDA's own intrinsics, for the host, from the PTX manual.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cmath>

#include "../threads.h"

#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#undef __forceinline__
#define __shared__ static
#define __launch_bounds__(...)
#define __grid_constant__
#define __forceinline__ inline

inline int min(int a, int b) { return std::min(a, b); }
inline int max(int a, int b) { return std::max(a, b); }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __popcll(uint64_t bits) { return __builtin_popcountll(bits); }
inline int __ffsll(uint64_t bits) { return __builtin_ffsll(bits); }
inline float __fdividef(float a, float b) { return a / b; }
inline int atomicAdd(int* target, int value) { return (*target += value) - value; }
inline int __clz(uint32_t bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __ffs(uint32_t bits) { return __builtin_ffs(bits); }
inline int __float2int_rn(float value) { return std::isnan(value) ? 0 : int(std::clamp<double>(std::nearbyint(value), INT32_MIN, INT32_MAX)); }
inline uint32_t __funnelshift_l(uint32_t low, uint32_t high, uint32_t shift) { return (uint64_t(high) << 32 | low) << shift % 32 >> 32; }
inline void __syncthreads() { emulator::meet(emulator::block, blockDim.x); }
inline void __threadfence() {}
inline void __syncwarp() { emulator::exchange(0); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

template <class Word>
Word __dp4a(Word a, Word b, Word sum) {
  using Byte = std::conditional_t<std::is_signed_v<Word>, int8_t, uint8_t>;
  for (int i = 0; i < 32; i += 8) sum += Byte(a >> i) * Byte(b >> i);
  return sum;
}

inline uint32_t __dp2a_lo(uint32_t halves, uint32_t bytes, uint32_t sum) {
  return sum + (halves & 0xFFFF) * (bytes & 0xFF) + (halves >> 16) * (bytes >> 8 & 0xFF);
}

template <class Value>
Value __shfl_sync(uint32_t, Value value, int lane) {
  return emulator::exchange(value)[lane % 32];
}

template <class Value>
Value __shfl_xor_sync(uint32_t mask, Value value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

inline int __shfl_up_sync(uint32_t mask, int value, int distance) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane);
}

inline uint32_t __reduce_max_sync(uint32_t, uint32_t value) {
  const uint32_t* values = emulator::exchange(value);
  return *std::max_element(values, values + 32);
}

template <class Value>
Value __reduce_add_sync(uint32_t, Value value) {
  const Value* values = emulator::exchange(value);
  Value sum = 0;
  for (int lane = 0; lane < 32; ++lane) sum += values[lane];
  return sum;
}

inline uint32_t __ballot_sync(uint32_t mask, bool vote) { return __reduce_add_sync(mask, uint32_t(vote) << threadIdx.x % 32); }

inline uint32_t __match_any_sync(uint32_t, int value) {
  const int* values = emulator::exchange(value);
  uint32_t lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= uint32_t(values[lane] == value) << lane;
  return lanes;
}

namespace laguna {

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
};

template <class Kernel>
int resident_blocks(Kernel, int, int) {
  return 2;
}

template <class Kernel, class... Arguments>
void launch(Kernel kernel, Grid grid, cudaStream_t, const Arguments&... arguments) {
  emulator::run_grid(grid.blocks, grid.threads, grid.shared_bytes, [&] { kernel(arguments...); });
}

inline int multiprocessor_shared_bytes() { return 0; }
inline void __nanosleep(unsigned) {}
inline void pdl_wait() {}
inline void pdl_release() {}
inline uint8_t* shared_memory() { return emulator::shared; }
inline uint32_t shared_address(const void* pointer) { return static_cast<const uint8_t*>(pointer) - emulator::shared; }
inline uint32_t mask_and_flip(uint32_t value, uint32_t mask, uint32_t flip) { return (value & mask) ^ flip; }

inline uint32_t dot_bytes(uint32_t unsigned_bytes, uint32_t signed_bytes, int sum) {
  for (int i = 0; i < 32; i += 8) sum += uint8_t(unsigned_bytes >> i) * int8_t(signed_bytes >> i);
  return sum;
}

template <class Sum>
void add_in_place(Sum& sum, Sum value) {
  sum += value;
}

inline float half_value(uint16_t bits) {
  static const std::vector<float> values = [] {
    std::vector<float> all;
    for (int i = 0; i < 1 << 16; ++i) all.push_back(__half2float(__half_raw{uint16_t(i)}));
    return all;
  }();
  return values[bits];
}

inline uint32_t multiply_add_halves(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) {
    const double exact = double(half_value(a >> shift)) * half_value(b >> shift) + half_value(c >> shift);
    return uint32_t(__half_raw(__double2half(exact)).x) << shift;
  };
  return half(0) | half(16);
}

struct Fragments {
  uint32_t a[4], b[2];
};

// The two rows of a warp's A operand that this lane's sums belong to.
inline void operand_rows(float (&rows)[2][16], const Fragments* lanes) {
  for (int i = 0; i < 32; ++i) {
    const int row = i / 16, k = i % 16;
    rows[row][k] = half_value(lanes[threadIdx.x % 32 / 4 * 4 + k % 8 / 2].a[row + k / 8 * 2] >> k % 2 * 16);
  }
}

__attribute__((noinline)) inline void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const Fragments* lanes = emulator::exchange(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  float rows[2][16];
  operand_rows(rows, lanes);
  for (int i = 0; i < 32; ++i) {
    const int odd = i / 16, k = i % 16, column = threadIdx.x % 4 * 2 + odd;
    const float b = half_value(lanes[4 * column + k % 8 / 2].b[k / 8] >> k % 2 * 16);
    sums[odd] += rows[0][k] * b;
    sums[2 + odd] += rows[1][k] * b;
  }
}

inline uint2 mma_halves(const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  float sums[4] = {};
  mma(sums, a, b0, b1);
  const auto bits = [&](int i) { return uint32_t(__half_raw(__float2half_rn(sums[i])).x); };
  return {bits(0) | bits(1) << 16, bits(2) | bits(3) << 16};
}

template <class Byte>
void operand_rows(int (&rows)[2][32], const Fragments* lanes) {
  for (int i = 0; i < 64; ++i) {
    const int row = i / 32, k = i % 32;
    rows[row][k] = Byte(lanes[threadIdx.x % 32 / 4 * 4 + k % 16 / 4].a[row + k / 16 * 2] >> k % 4 * 8);
  }
}

template <class Byte>
__attribute__((noinline)) void mma_bytes(int (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const Fragments* lanes = emulator::exchange(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  int rows[2][32];
  operand_rows<Byte>(rows, lanes);
  for (int i = 0; i < 64; ++i) {
    const int odd = i / 32, k = i % 32, column = threadIdx.x % 4 * 2 + odd;
    const int b = int8_t(lanes[4 * column + k % 16 / 4].b[k / 16] >> k % 4 * 8);
    sums[odd] += rows[0][k] * b;
    sums[2 + odd] += rows[1][k] * b;
  }
}

inline void mma(int (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) { mma_bytes<int8_t>(sums, a, b0, b1); }
inline void mma_unsigned(int (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) { mma_bytes<uint8_t>(sums, a, b0, b1); }

inline void load_matrices(uint32_t (&matrices)[4], const void* row) {
  const auto* rows = emulator::exchange(static_cast<const uint32_t*>(row));
  for (int i = 0; i < 4; ++i) matrices[i] = rows[8 * i + threadIdx.x % 32 / 4][threadIdx.x % 4];
}

// The target is spoiled at once and filled at the last moment, so a read on either side is caught.
inline void copy_async(void* target, const void* source) {
  memset(target, 0xFF, 16);
  emulator::self().copies.open.push_back([=] { memcpy(target, source, 16); });
}

inline void copy_async_if(bool wanted, void* target, const void* source) {
  if (wanted) copy_async(target, source);
}

inline void commit_copies() { emulator::self().copies.commit(); }

template <int kPending>
void await_copies() {
  emulator::self().copies.await(kPending);
}

inline void prefetch_line(const void*) {}

inline bool arrives_last(uint32_t* counter, uint32_t count) { return (*counter = (*counter + 1) % count) == 0; }

inline float4 load_from_l2(const float4* source) { return *source; }

inline void store_streaming(void* target, uint2 value) { *static_cast<uint2*>(target) = value; }

template <int kRow>
void store_row(void* first, uint32_t row_bytes, int rows, uint2 value) {
  if (kRow < rows) memcpy(static_cast<uint8_t*>(first) + kRow * row_bytes, &value, sizeof value);
}

inline void add_to_global(float* target, float4 values) {
  target[0] += values.x, target[1] += values.y, target[2] += values.z, target[3] += values.w;
}

}  // namespace laguna
