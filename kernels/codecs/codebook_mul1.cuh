// A weight is linear in the sum of the hashed word's four bytes: slope * (sum - centre). The kernels
// multiply by the sum alone. The centre comes off in their epilogues, and the slope is in the multipliers.
#pragma once

#include "numbers.cuh"

namespace laguna::codebook_mul1 {

struct Codebook {
  static constexpr bool kLinear = true;
  static constexpr int kWeights = 1;  // of one hashed word
  static constexpr uint32_t kMultiplier = 0x83DCD12D;
  // A weight is its operand less the excess, times the gain: against limbs, and in fp16.
  static constexpr float kLimbExcess = 1329.0 * 2048 / 1774 - 1024, kLimbGain = kLinearGain;
  static constexpr float kHalfExcess = 1024 + kLimbExcess, kHalfGain = kLinearGain;

  __device__ static uint32_t addends(uint32_t product) { return product; }

  // From 1024 up, fp16's bits count in ones.
  __device__ static uint32_t half_pair(const uint32_t (&words)[2]) {
    return __byte_perm(__dp4a(words[0], 0x01010101u, 0x6400u), __dp4a(words[1], 0x01010101u, 0x6400u), 0x5410);
  }

  // The weights themselves, as the format rounds them.
  __device__ static uint32_t values(uint32_t pair) {
    constexpr uint32_t kSlopes = 0x1EEE1EEE, kIntercepts = 0xC931C931;
    return multiply_add_halves(pair, kSlopes, kIntercepts);
  }

  // Signed bytes of (sum - 509) / 4, rounded down. That is centred, so nothing comes off afterwards.
  __device__ static uint32_t int8_quad(const uint32_t (&words)[4]) {
    const auto in_second_byte = [&](int i) { return __dp4a(words[i], 0x40404040u, 0x10000u - 509 * 64); };
    return __byte_perm(__byte_perm(in_second_byte(0), in_second_byte(1), 0x51),
                       __byte_perm(in_second_byte(2), in_second_byte(3), 0x51), 0x5410);
  }
};

}  // namespace laguna::codebook_mul1
