// NVFP4 and MXFP4, with the interface of codecs/trellis.cuh.
#pragma once

#include "numbers.cuh"

namespace laguna {

// The strip is [substep][lane][fragment] words of eight codes, then a word of four outputs' scales
// for each kScaleInputs inputs of each group. A code's bits are placed where fp16 reads them as 2^-14
// times its value, and a scale is the top byte of an unsigned fp16, so their product is exact.
template <int kScaleInputs>
class Fp4Codec {
  static constexpr int kLanesPerScale = kScaleInputs / 16, kCodeBytes = kSubsteps * kWarp * 8;

 public:
  static constexpr bool kLinear = false, kHasAddends = false;
  static constexpr int kWeights = 1;
  static constexpr int kStripBytes = kCodeBytes + kWarp / kLanesPerScale * 4;
  static constexpr int kStepBytes = kStrips * kStripBytes;

  __device__ Fp4Codec(const uint8_t* strip, int lane) {
#pragma unroll
    for (int i = 0; i < kSubsteps; ++i) codes_[i] = load<uint2>(strip + (i * kWarp + lane) * 8);
    const uint32_t bytes = load<uint32_t>(strip + kCodeBytes + lane / kLanesPerScale * 4);
    scales_[0] = bit_cast<__half2>(bytes << 7 & 0x7F807F80);
    scales_[1] = bit_cast<__half2>(bytes >> 1 & 0x7F807F80);
  }

  template <int kFragment, int kSubstep, bool = true>
  __device__ void decode(uint32_t (&operand)[4]) const {
    const uint32_t word = kFragment == 0 ? codes_[kSubstep].x : codes_[kSubstep].y;
    // Sign and magnitude of the last two pairs move by different amounts: one multiply does both.
    const uint32_t placed[4] = {word, word << 3, (word & 0x40384038) * (2 + 64), (word & 0x20072007) * (4 + 512)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const __half2 scale = i % 2 == 0 ? __low2half2(scales_[kFragment]) : __high2half2(scales_[kFragment]);
      operand[i] = multiply_halves(placed[i] & 0x8E008E00, bit_cast<uint32_t>(scale));
    }
  }

 private:
  uint2 codes_[kSubsteps];
  __half2 scales_[2];
};

}  // namespace laguna
