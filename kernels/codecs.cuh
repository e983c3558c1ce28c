// Both weight formats, from a strip in shared memory to fp16 MMA operands in registers.
//
// Each codec is built from a strip's bytes, and `decode` then gives one 16 x 16 operand. Its
// registers 0 and 2 belong to output 4 * group + 2 * fragment, and 1 and 3 to the next one.
#pragma once

#include "numbers.cuh"

namespace laguna {

// Shifts, permutes and logic share one half-rate pipe, which bounds trellis decoding. Multiplying
// by a number that the compiler cannot see moves the left shifts to another.
static __constant__ uint32_t powers_of_two[8] = {1, 2, 4, 8, 16, 32, 64, 128};

// EXL3 with the mcg codebook. A lane owns 64 consecutive positions of one tile's ring; the strip
// is [word pair][lane].
template <int kBits>
class TrellisCodec {
 public:
  static constexpr bool kHot = false;
  static constexpr int kStripBytes = kBits * kWarp * 8;
  static constexpr int kStepBytes = kStrips * kStripBytes;

  __device__ TrellisCodec(const uint8_t* strip, int lane) {
    // The first states reach back into the previous quarter of the ring, four lanes away.
    const int previous = (lane & 16) | ((lane - 4) & 15);
    words_[0] = load<uint32_t>(strip + ((kBits - 1) * kWarp + previous) * 8 + 4);
#pragma unroll
    for (int i = 0; i < kBits; ++i) {
      const uint2 pair = load<uint2>(strip + (i * kWarp + lane) * 8);
      words_[2 * i + 1] = pair.x;
      words_[2 * i + 2] = pair.y;
    }
  }

  __device__ void decode(uint32_t (&operand)[4], int fragment, int substep) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int position = 32 * fragment + 8 * substep + 4 * (i % 2) + 2 * (i / 2);
      operand[i] = bit_cast<uint32_t>(__lows2half2(weight(position), weight(position + 1)));
    }
  }

  // Half a substep, with each weight left as its two addends. Against doubled inputs the tensor
  // core adds them, which saves a quarter of the instructions and takes twice the MMAs.
  __device__ void decode_addends(uint32_t (&operand)[4], int fragment, int half_substep) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      operand[i] = addends(32 * fragment + 8 * (half_substep / 2) + 2 * (half_substep % 2) + 4 * (i % 2) + i / 2);
    }
  }

 private:
  // In both halves. Adding before packing takes one permute a pair, not two.
  __device__ __half2 weight(int position) const {
    const __half2 both = bit_cast<__half2>(addends(position));
    return __hadd2(__low2half2(both), __high2half2(both));
  }

  __device__ uint32_t addends(int position) const {
    return mask_and_flip(state(position) * 0xCBAC1FEDu, 0x8FFF8FFF, 0x3B603B60);
  }

  // The 16 bits that end with the position's own. Words are read from their top bit down.
  __device__ uint32_t state(int position) const {
    const int start = 16 + (position + 1) * kBits, word = start / 32;
    if (start % 32 == 16) return words_[word] & 0xFFFF;
    const uint32_t window = start % 32 < 16 ? words_[word] : __byte_perm(words_[word + 1], words_[word], 0x5432);
    const uint32_t aligned = start % 8 == 0 ? window : window * powers_of_two[start % 8];
    return start % 16 < 8 ? aligned >> 16 : __byte_perm(aligned, 0, 0x4421);
  }

  uint32_t words_[2 * kBits + 1];
};

// NVFP4. The strip is [substep][lane][fragment] words of eight codes, then [lane] four scales.
// A code's bits are placed where fp16 reads them as 2^-14 times its value, and a scale is the top
// byte of an unsigned fp16, so their product is exact.
class Nvfp4Codec {
 public:
  static constexpr bool kHot = true;
  static constexpr int kStripBytes = kSubsteps * kWarp * 8 + kWarp * 4;
  static constexpr int kStepBytes = kStrips * kStripBytes;

  __device__ Nvfp4Codec(const uint8_t* strip, int lane) {
#pragma unroll
    for (int i = 0; i < kSubsteps; ++i) codes_[i] = load<uint2>(strip + (i * kWarp + lane) * 8);
    const uint32_t bytes = load<uint32_t>(strip + kSubsteps * kWarp * 8 + lane * 4);
    scales_[0] = bit_cast<__half2>(bytes << 7 & 0x7F807F80);
    scales_[1] = bit_cast<__half2>(bytes >> 1 & 0x7F807F80);
  }

  __device__ void decode(uint32_t (&operand)[4], int fragment, int substep) const {
    const uint32_t word = fragment == 0 ? codes_[substep].x : codes_[substep].y;
    // Sign and magnitude of the last two pairs move by different amounts: one multiply does both.
    const uint32_t placed[4] = {word, word << 3, (word & 0x40384038) * (2 + 64), (word & 0x20072007) * (4 + 512)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const __half2 scale = i % 2 == 0 ? __low2half2(scales_[fragment]) : __high2half2(scales_[fragment]);
      operand[i] = multiply_halves(placed[i] & 0x8E008E00, bit_cast<uint32_t>(scale));
    }
  }

 private:
  uint2 codes_[kSubsteps];
  __half2 scales_[2];
};

using HotCodec = Nvfp4Codec;
using TailCodec = TrellisCodec<LAGUNA_BITS>;
static_assert(TailCodec::kStepBytes <= HotCodec::kStepBytes, "buffers are sized for a hot step");

}  // namespace laguna
