// One hashed word gives two weights, each a small linear form of its four bytes less that form's mean.
// As with mul1, the means come off in the epilogues, and the slope is in the multipliers.
#pragma once

#include "numbers.cuh"

namespace laguna::codebook_pair {

template <int... kFactors>
struct Form {
  static constexpr float kMean = 127.5f * (kFactors + ...);

  __device__ static float4 factors() { return {kFactors...}; }

  // kGain times the centred form, plus kHalves / 2.
  template <int kGain, int kHalves>
  __device__ static uint32_t of(uint32_t word) {
    constexpr float kAddend = kHalves / 2.0f - kGain * kMean;
    static_assert(int(kAddend) == kAddend);
    uint32_t bytes = 0;
    ((bytes = bytes >> 8 | uint32_t(kGain * kFactors) << 24), ...);
    return dot_bytes(word, bytes, int(kAddend));
  }
};

struct Codebook {
  static constexpr bool kLinear = true;
  static constexpr int kWeights = 2;
  static constexpr uint32_t kMultiplier = 0x49B410F5;
  using First = Form<2, 2, 3, 0>;
  using Second = Form<2, -2, 0, 3>;
  // The forms have twice the range of mul1's sum.
  static constexpr float kGain = kLinearGain / 2;

  // Below 2048, fp16's bits count in steps of 2^-24. Tensor cores take such subnormals at full speed.
  static constexpr float kHalfMean = 1023.5f, kHalfExcess = kHalfMean * 0x1p-24f, kHalfGain = kGain * 0x1p24f;
  // A byte's factor is at most four times the inputs' peak, and two limbs hold just under twice that peak.
  static constexpr float kShrink = 63.0f / 128, kLimbGain = kGain / kShrink, kLimbExcess = 127.5f;

  __device__ static uint32_t addends(uint32_t product) { return product; }

  // What the word's four bytes are multiplied by, for its two inputs.
  __device__ static float4 byte_factors(float first, float second) {
    return multiply_add(First::factors(), first * kShrink, Second::factors() * (second * kShrink));
  }

  __device__ static uint32_t half_pair(const uint32_t (&words)[1]) {
    constexpr int kHalves = 2 * kHalfMean;
    return __byte_perm(First::of<1, kHalves>(words[0]), Second::of<1, kHalves>(words[0]), 0x5410);
  }

  // The weights themselves. Both steps are exact.
  __device__ static uint32_t values(uint32_t pair) {
    constexpr uint32_t kSlopes = 0x78007800, kIntercepts = 0xBFFFBFFF;  // 2^15, and -1023.5 * 2^-9
    return multiply_add_halves(pair, kSlopes, kIntercepts);
  }

  // Signed bytes of an eighth of each centred form, rounded to nearest in a sum's second byte.
  __device__ static uint32_t int8_quad(const uint32_t (&words)[2]) {
    const auto both = [](uint32_t word) {
      return __byte_perm(First::of<32, 256>(word), Second::of<32, 256>(word), 0x51);
    };
    return __byte_perm(both(words[0]), both(words[1]), 0x5410);
  }
};

}  // namespace laguna::codebook_pair
