// The codebooks whose value is the sum of two fp16 numbers, cut from one hashed word.
#pragma once

#include "numbers.cuh"

namespace laguna {

template <uint32_t kFactor, uint32_t kAddend>
struct SumOfHalves {
  static constexpr bool kLinear = false;
  static constexpr int kWeights = 1;
  static constexpr uint32_t kMultiplier = kFactor;

  __device__ static uint32_t addends(uint32_t product) {
    return mask_and_flip(product + kAddend, 0x8FFF8FFF, 0x3B603B60);
  }

  // Adding before packing takes one permute a pair, not two.
  __device__ static uint32_t half_pair(const uint32_t (&words)[2]) {
    const auto sum = [](uint32_t word) {
      const __half2 both = bit_cast<__half2>(word);
      return __hadd2(__low2half2(both), __high2half2(both));
    };
    return bit_cast<uint32_t>(__lows2half2(sum(words[0]), sum(words[1])));
  }

  __device__ static uint32_t values(uint32_t pair) { return pair; }
};

}  // namespace laguna
