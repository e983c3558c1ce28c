// Four values a lane, their 16-bit forms, and the powers of two that keep them in fp16's range.
#pragma once

#include <cstring>
#include <platform/device.cuh>

#include "layout.h"

namespace laguna {

constexpr uint32_t kAllLanes = 0xFFFFFFFF;

template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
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

// The model's dtype, which only the first and the last kernel see.
#if LAGUNA_BFLOAT16
using ModelPair = __nv_bfloat162;
__device__ __forceinline__ float2 widen(ModelPair pair) { return __bfloat1622float2(pair); }
__device__ __forceinline__ ModelPair narrow(float low, float high) { return __floats2bfloat162_rn(low, high); }
#else
using ModelPair = __half2;
__device__ __forceinline__ float2 widen(ModelPair pair) { return __half22float2(pair); }
__device__ __forceinline__ ModelPair narrow(float low, float high) { return __floats2half2_rn(low, high); }
#endif

__device__ __forceinline__ float peak_of(float4 values) {
  return fmaxf(fmaxf(fabsf(values.x), fabsf(values.y)), fmaxf(fabsf(values.z), fabsf(values.w)));
}

// Magnitudes order as their bits do.
__device__ __forceinline__ float warp_peak(float magnitude) {
  return bit_cast<float>(__reduce_max_sync(kAllLanes, bit_cast<uint32_t>(magnitude)));
}

// `warp_peaks` is shared memory, one float a warp.
__device__ __forceinline__ float block_peak(float magnitude, float* warp_peaks) {
  const int lane = threadIdx.x % kWarp, warps = blockDim.x / kWarp;
  magnitude = warp_peak(magnitude);
  if (lane == 0) warp_peaks[threadIdx.x / kWarp] = magnitude;
  __syncthreads();
  return warp_peak(warp_peaks[min(lane, warps - 1)]);
}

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
