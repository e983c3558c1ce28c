// A linear codebook's hashed word can go straight into an int8 MMA, whose other operand has a factor for each of
// its four bytes. A factor is fixed point, in two signed limbs. Those are two columns, so an MMA serves four rows.
//
// mul1's factors are one input, four times. A pair's are four mixtures of two inputs, which are made ahead.
// They take twice the room, as two planes that are each laid out like mul1's one.
#pragma once

#include "codecs/codebook_pair.cuh"

namespace laguna {

// `put(plane, byte of the step, word)` stores four limbs. The result is the sum of the rounded values.
template <class Put>
__device__ __forceinline__ int put_limbs(float4 values, int byte, Put put, int plane = 0) {
  // Adding this leaves the rounded value in a float's last bits, and 128 more, so that its low byte can be signed.
  constexpr float kRounder = (3 << 22) + 128;
  const uint4 fixed = bit_cast<uint4>(values + float4{kRounder, kRounder, kRounder, kRounder});
  const uint32_t first = __byte_perm(fixed.x, fixed.y, 0x5140), second = __byte_perm(fixed.z, fixed.w, 0x5140);
  put(plane, byte, __byte_perm(first, second, 0x7632));
  put(plane, kStep + byte, __byte_perm(first, second, 0x5410) ^ 0x80808080);
  return fixed.x + fixed.y + fixed.z + fixed.w - 4 * bit_cast<uint32_t>(kRounder);
}

// The same for the two pairs at a position of a step. A lane's eight pairs lie in the order 0, 4, 1, 5 and so on.
template <class Put>
__device__ __forceinline__ int put_pair_limbs(float4 values, int position, Put put) {
  using Codebook = codebook_pair::Codebook;
  const int byte = position / 16 * 16 + position / 8 % 2 * 4, plane = position / 4 % 2;
  return put_limbs(Codebook::byte_factors(values.x, values.y), byte, put, plane) +
         put_limbs(Codebook::byte_factors(values.z, values.w), byte + 8, put, plane);
}

// The same for mul1, with each limb repeated ahead. That takes four planes.
template <class Put>
__device__ __forceinline__ int put_repeated_limbs(float4 values, int position, Put put) {
  return put_limbs(values, position / 16 * 16 + position / 8 % 2 * 8, [&](int, int byte, uint32_t limbs) {
    const auto repeated = [&](int index) { return __byte_perm(limbs, 0, 0x1111 * index); };
    put(position / 2 % 4, byte, uint2{repeated(0), repeated(1)});
    put(position / 2 % 4 + 1, byte, uint2{repeated(2), repeated(3)});
  });
}

// What a lane multiplies one step's addends by. With one plane it repeats limbs on the way.
template <int kPlanes>
struct StepFactors {
  uint4 planes[kPlanes];

  StepFactors() = default;
  __device__ __forceinline__ StepFactors(const uint8_t* first, int plane_bytes) {
#pragma unroll
    for (int i = 0; i < kPlanes; ++i) planes[i] = load<uint4>(first + i * plane_bytes);
  }

  // For the codec's `decode_addends`.
  template <int kDepth, int kRegister>
  __device__ __forceinline__ uint32_t operand() const {
    if constexpr (kPlanes > 1) return word<kDepth % 2 * 2 + kRegister>(planes[kDepth / 2]);
    constexpr int kInput = 8 * (kDepth % 2) + 2 * (kDepth / 2) + kRegister;
    return __byte_perm(word<kInput / 4>(planes[0]), 0, 0x1111 * (kInput % 4));
  }
};

// One strip of a step, against kFours times four rows. `sums` is [four][fragment][MMA accumulator].
template <int kFours, class Codec, class Limbs>
__device__ __forceinline__ void multiply_limbs(int (*sums)[2][4], const Codec& codec, const Limbs* limbs) {
  unrolled<2 * Codec::kAddendDepths>([&](auto i) LAGUNA_INLINED {
    constexpr int kDepth = i.value / 2, kFragment = i.value % 2;
    uint32_t operand[4];
    codec.template decode_addends<kFragment, kDepth>(operand);
#pragma unroll
    for (int four = 0; four < kFours; ++four) {
      mma_unsigned(sums[four][kFragment], operand, limbs[four].template operand<kDepth, 0>(),
                   limbs[four].template operand<kDepth, 1>());
    }
  });
}

}  // namespace laguna
