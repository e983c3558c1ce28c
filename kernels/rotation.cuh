// The 128-point Hadamard transform, as two MMAs of one warp. Lane l holds positions 4l .. 4l + 3.
//
// The first MMA transforms the low four bits of the position and the second the high three. Each
// one transposes the warp's 16 x 8 values, so after both they are back in their lanes.
#pragma once

#include "numbers.cuh"

namespace laguna {

// Entries of 1/4 are exact in fp16, and leave each rotation short by a factor of sqrt(2).
// A matrix has two of them.
constexpr float kRotationPairGain = 2.0f;

// With kFromTrellis the input is a tail result (see `trellis_channel`), and the output is in channel
// order. Otherwise the output keeps the input's order, which may be any permutation of bits.
template <bool kFromTrellis>
class Rotation {
 public:
  __device__ explicit Rotation(int lane)
      : low_bits_{entries<0>(lane), entries<1>(lane), entries<2>(lane), entries<3>(lane)},
        high_bits_{entries<kHighBits>(lane), 0, 0, high_bits_[0]} {}

  __device__ Rotation settle() const {
    Rotation same = *this;
#pragma unroll
    for (uint32_t& entry : same.low_bits_) entry = settled(entry);
    same.high_bits_[0] = same.high_bits_[3] = settled(high_bits_[0]);
    return same;
  }

  __device__ float4 operator()(uint2 halves) const {
    float first[4] = {};
    add(first, halves);
    return finish(first);
  }

  // The same in two halves, for a sum: `add` each term to zeros, and then `finish`.
  __device__ void add(float (&first)[4], uint2 halves) const { mma(first, low_bits_, halves.x, halves.y); }

  __device__ float4 finish(const float (&first)[4]) const {
    float second[4] = {};
    mma(second, high_bits_, to_halves(first[0], first[1]), to_halves(first[2], first[3]));
    return {second[0], second[1], second[2], second[3]};
  }

  // As the call, but what fp16 drops between the two MMAs goes through a third. This is for gate and
  // up: an error in a gate near zero is multiplied by its up, however large that is.
  __device__ float4 compensated(uint2 halves) const {
    float first[4] = {}, second[4] = {};
    mma(first, low_bits_, halves.x, halves.y);
    const float4 exact{first[0], first[1], first[2], first[3]};
    const uint2 kept = to_halves(exact), dropped = to_halves(exact + from_halves(kept) * -1.0f);
    mma(second, high_bits_, kept.x, kept.y);
    mma(second, high_bits_, dropped.x, dropped.y);
    return {second[0], second[1], second[2], second[3]};
  }

 private:
  static constexpr int kHighBits = 4;

  // Bit l says whether lane l's entry in this half of this operand register is negative.
  LAGUNA_INLINE static constexpr uint32_t signs(int operand, int half) {
    uint32_t lanes = 0;
    for (int lane = 0; lane < kWarp; ++lane) {
      const int group = lane / 4, quarter = lane % 4;
      const int to = group / 2 * 4 + operand % 2 * 2 + group % 2, from = quarter * 4 + operand / 2 * 2 + half;
      int common = to & (kFromTrellis ? trellis_channel(from) : from);
      if (operand == kHighBits) common = group & (2 * quarter + half);
      lanes |= uint32_t((common ^ common >> 1 ^ common >> 2 ^ common >> 3) & 1) << lane;
    }
    return lanes;
  }

  template <int kOperand>
  __device__ static uint32_t entries(int lane) {
    constexpr uint32_t kQuarters = 0x34003400, kLow = signs(kOperand, 0), kHigh = signs(kOperand, 1);
    return kQuarters | (kLow >> lane & 1) << 15 | (kHigh >> lane) << 31;
  }

  uint32_t low_bits_[4], high_bits_[4];
};

// The same transform and gain in fp32, by shuffles. It keeps its input's order, and needs no range.
__device__ __forceinline__ float4 rotate_exactly(float4 values, int lane) {
  const float4 v = values * (1.0f / 16), pairs{v.x + v.y, v.x - v.y, v.z + v.w, v.z - v.w};
  values = {pairs.x + pairs.z, pairs.y + pairs.w, pairs.x - pairs.z, pairs.y - pairs.w};
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const auto partner = [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
    values = multiply_add(values, lane & distance ? -1.0f : 1.0f,
                          {partner(values.x), partner(values.y), partner(values.z), partner(values.w)});
  }
  return values;
}

}  // namespace laguna
