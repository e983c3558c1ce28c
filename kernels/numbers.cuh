// Four values a lane, their 16-bit forms, and the powers of two that keep them in fp16's range.
#pragma once

#include <cstring>
#include <platform/device.cuh>
#include <utility>

#include "layout.h"

// For a long lambda. As a call it would hold its sums in memory, and serialise Hopper's MMAs.
#define LAGUNA_INLINED __attribute__((always_inline))

namespace laguna {

constexpr uint32_t kAllLanes = 0xFFFFFFFF;

template <class Body, int... kIndices>
__device__ __forceinline__ void for_each_index(Body body, std::integer_sequence<int, kIndices...>) {
  (body(std::integral_constant<int, kIndices>{}), ...);
}

// A loop that is unrolled before any optimiser sees it. A pragma is declined for long bodies, which
// moves the sums to memory, and otherwise takes several times as long to compile.
template <int kCount, class Body>
__device__ __forceinline__ void unrolled(Body body) {
  for_each_index(body, std::make_integer_sequence<int, kCount>{});
}

template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

template <int kIndex>
__device__ __forceinline__ uint32_t word(const uint4& words) {
  return kIndex == 0 ? words.x : kIndex == 1 ? words.y : kIndex == 2 ? words.z : words.w;
}

template <class Vector>
__device__ __forceinline__ Vector load(const void* source) {
  return *static_cast<const Vector*>(source);
}

template <class Vector>
__device__ __forceinline__ void store(void* target, const Vector& value) {
  *static_cast<Vector*>(target) = value;
}

__device__ __forceinline__ float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
__device__ __forceinline__ float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
__device__ __forceinline__ float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

__device__ __forceinline__ uint32_t to_halves(float low, float high) {
  return bit_cast<uint32_t>(__floats2half2_rn(low, high));
}

__device__ __forceinline__ uint2 to_halves(float4 values) {
  return {to_halves(values.x, values.y), to_halves(values.z, values.w)};
}

__device__ __forceinline__ float4 from_halves(uint2 halves) {
  const float2 low = __half22float2(bit_cast<__half2>(halves.x)), high = __half22float2(bit_cast<__half2>(halves.y));
  return {low.x, low.y, high.x, high.y};
}

__device__ __forceinline__ uint32_t multiply_halves(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hmul2(bit_cast<__half2>(a), bit_cast<__half2>(b)));
}

// Fused by name, so that every variant of a kernel rounds alike and a row's bits do not depend on its batch.
__device__ __forceinline__ float4 multiply_add(float4 a, float b, float4 c) {
  return {fmaf(a.x, b, c.x), fmaf(a.y, b, c.y), fmaf(a.z, b, c.z), fmaf(a.w, b, c.w)};
}

// The model's dtype, which only the first and the last kernels see.
__device__ __forceinline__ float4 from_model(uint2 values, bool is_bfloat16) {
  if (!is_bfloat16) return from_halves(values);
  return {bit_cast<float>(values.x << 16), bit_cast<float>(values.x & 0xFFFF0000), bit_cast<float>(values.y << 16),
          bit_cast<float>(values.y & 0xFFFF0000)};
}

__device__ __forceinline__ uint32_t to_model(float low, float high, bool is_bfloat16) {
  return is_bfloat16 ? bit_cast<uint32_t>(__floats2bfloat162_rn(low, high)) : to_halves(low, high);
}

__device__ __forceinline__ float peak_of(float4 values) {
  return fmaxf(fmaxf(fabsf(values.x), fabsf(values.y)), fmaxf(fabsf(values.z), fabsf(values.w)));
}

// Magnitudes order as their bits do, and a NaN then comes last.
__device__ __forceinline__ float larger(float a, float b) {
  return bit_cast<uint32_t>(a) > bit_cast<uint32_t>(b) ? a : b;
}

__device__ __forceinline__ float warp_peak(float magnitude) {
  return bit_cast<float>(__reduce_max_sync(kAllLanes, bit_cast<uint32_t>(magnitude)));
}

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// The same value, but the compiler cannot compute it again in every turn of a loop to save its register.
__device__ __forceinline__ uint32_t settled(uint32_t value) { return __shfl_sync(kAllLanes, value, threadIdx.x); }

// An MMA with ones leaves a quarter of the sum in each of four neighbouring lanes.
__device__ __forceinline__ float warp_sum(uint2 halves) {
  constexpr uint32_t kOnes = 0x3C003C00;
  float columns[4] = {};
  mma(columns, {kOnes, kOnes, kOnes, kOnes}, halves.x, halves.y);
  const float quarter = columns[0] + columns[1], half = quarter + __shfl_xor_sync(kAllLanes, quarter, 1);
  return half + __shfl_xor_sync(kAllLanes, half, 2);
}

__device__ __forceinline__ int warp_inclusive_sum(int value, int lane) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int before = __shfl_up_sync(kAllLanes, value, distance);
    if (lane >= distance) value += before;
  }
  return value;
}

// `warp_peaks` is shared memory, one float a warp.
__device__ __forceinline__ float block_peak(float magnitude, float* warp_peaks) {
  const int lane = threadIdx.x % kWarp, warps = blockDim.x / kWarp;
  magnitude = warp_peak(magnitude);
  if (lane == 0) warp_peaks[threadIdx.x / kWarp] = magnitude;
  __syncthreads();
  return warp_peak(warp_peaks[min(lane, warps - 1)]);
}

// mul1's sums count at this scale, and pairs at half of it, which brings both below 4. ops/packing.py undoes it.
constexpr float kLinearGain = 1.0f / 128;
// The integer formats, against fp16 inputs in range. A weight in int8 is 1 / 32 at that scale, so the two cancel.
constexpr float kLimbsPerUnit = 4, kUnitsPerInt8 = 32;
constexpr float kLeastIntegerPeak = 1e-30f;  // keeps the factor for a row of zeros finite

// The power of two that brings `peak` into [2^11, 2^12), where a rotation cannot overflow fp16.
struct RangeScale {
  float apply, undo;

  __device__ explicit RangeScale(float peak) {
    const uint32_t exponent = max(bit_cast<uint32_t>(peak) >> 23, 12u) - 11;
    apply = bit_cast<float>((254 - exponent) << 23);
    undo = bit_cast<float>(exponent << 23);
  }
};

}  // namespace laguna
