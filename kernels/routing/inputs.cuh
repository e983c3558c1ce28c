// From a row of floats in shared memory to a GEMM's inputs, in any format.
#pragma once

#include "call.h"
#include "codecs/limbs.cuh"

namespace laguna {

// What brings a row with this peak into a format's range, and what undoes it after the GEMM.
// An integer holds no NaN, so there the factor carries it.
struct InputScale {
  float apply, undo;

  __device__ InputScale(Format format, float peak) {
    const float bounded = fmaxf(peak, kLeastIntegerPeak);
    const RangeScale range(format == Format::kHalf ? peak : bounded);
    apply = range.apply, undo = range.undo;
    if (format == Format::kHalf) return;
    if (format == Format::kLimbs) {
      apply *= kLimbsPerUnit;
    } else {
      apply = 127 / bounded, undo = bounded * (1.0f / 127 / kUnitsPerInt8);
    }
    if (!(peak < INFINITY)) undo = NAN;
  }
};

// The four values at a position, from a row in channel order.
__device__ __forceinline__ float4 staged_values(const float* row, Format format, int position) {
  const float2 low = load<float2>(row + staged_channel(format, position)),
               high = load<float2>(row + staged_channel(format, position + 2));
  return {low.x, low.y, high.x, high.y};
}

// `address(byte)` says where a byte of this position's step goes, in the first plane. `books` are the
// `LinearBook`s that will read it.
template <class Address>
__device__ __forceinline__ void store_integers(Format format, int books, float4 values, int position,
                                               int64_t plane_bytes, Address address) {
  const int byte = position % kStep;
  if (format == Format::kInt8) {
    return store(address(byte),
                 __byte_perm(__byte_perm(__float2int_rn(values.x), __float2int_rn(values.y), 0x40),
                             __byte_perm(__float2int_rn(values.z), __float2int_rn(values.w), 0x40), 0x5410));
  }
  if (books & kMul1) put_limbs(values, byte, [&](int, int at, uint32_t limbs) { store(address(at), limbs); });
  if (books & kPair)
    put_pair_limbs(values, byte,
                   [&](int plane, int at, uint32_t limbs) { store(address(at) + (1 + plane) * plane_bytes, limbs); });
}

}  // namespace laguna
