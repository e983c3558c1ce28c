// The arithmetic of the streaming kernel: one warp, one block of outputs, up to eight rows.
#pragma once

#include <type_traits>

#include "codecs/limbs.cuh"
#include "gemm/parts.cuh"

namespace laguna {

constexpr int kStreamRowBytes = step_row_bytes(Format::kHalf), kStreamInputBytes = kStreamRows * kStreamRowBytes;
// A stage is one step's inputs and then its weights. Pairs have at most 4 bits, and their second plane comes last.
constexpr int kSecondPlane = kStreamInputBytes + kStep * kBlock / 2;

// [strip][fragment][MMA accumulator]. A lane holds four consecutive results of each strip, for two rows.
using BlockSums = float[kStrips][2][4];

__device__ __forceinline__ int lane_row(int lane, int half) { return lane % 4 + 4 * half; }

__device__ __forceinline__ float4 lane_results(const BlockSums& sums, int strip, int half) {
  return {sums[strip][0][half], sums[strip][0][2 + half], sums[strip][1][half], sums[strip][1][2 + half]};
}

// Calls `multiply(sums of a strip, its codec)` for a step's strips. A step of trellis decoding is 13 KB
// of code, and two of those overflow the instruction cache. So where there are several, the loop stays
// rolled. It cannot index registers, so each strip starts from zero, and a branch adds it in its place.
// Rolling it by halves, or giving each multiprocessor one codec, is no faster. Pairs take half the code, and fit.
template <class Codec, class Strip, class Multiply>
__device__ __forceinline__ void for_each_strip(Strip (&sums)[kStrips], const uint8_t* stage, int lane,
                                               Multiply multiply) {
  const auto codec_of = [&](int strip) { return Codec(stage + kStreamInputBytes + strip * Codec::kStripBytes, lane); };
  if constexpr (Codec::kHasAddends && TailCodecs::kCount > 1 && Codec::kWeights == 1) {
    Codec codec = codec_of(0);
#pragma unroll 1
    for (unsigned index = 0; index < kStrips; ++index) {
      Strip strip{};
      multiply(strip, codec);
      // Loading overlaps the wait for the last MMAs. The last turn's load stands in place of a branch.
      codec = codec_of((index + 1) % kStrips);
      if (index < 2) {
        if (index == 0) sums[0].add(strip);
        else sums[1].add(strip);
      } else {
        if (index == 2) sums[2].add(strip);
        else sums[3].add(strip);
      }
    }
  } else {
    unrolled<kStrips>([&](auto index) LAGUNA_INLINED { multiply(sums[index.value], codec_of(index.value)); });
  }
}

template <class Sum, int kHalves>
struct StripSums {
  Sum sums[kHalves][2][4];

  __device__ __forceinline__ void add(const StripSums& other) {
    unrolled<8 * kHalves>([&](auto i) LAGUNA_INLINED {
      add_in_place(sums[i.value / 8][i.value / 4 % 2][i.value % 4],
                   other.sums[i.value / 8][i.value / 4 % 2][i.value % 4]);
    });
  }
};

// For fp16 inputs.
class HalfMultiplier {
  using Strip = StripSums<float, 1>;

 public:
  template <class Codec>
  __device__ __forceinline__ void add_step(const uint8_t* stage, int lane) {
    uint32_t inputs[2][4];
    // An MMA gives a lane two neighbouring columns, and those must be the rows of `lane_row`.
    const int row = lane % 8 / 2 + lane % 2 * 4;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      load_matrices(inputs[half], stage + swizzled(Format::kHalf, row, half * 64 + lane / 8 * kChunkBytes));
    for_each_strip<Codec>(strips_, stage, lane, [&](Strip& strip, const Codec& codec) LAGUNA_INLINED {
      unrolled<4 * kSubsteps>([&](auto i) LAGUNA_INLINED {
        constexpr int kHalfSubstep = i.value / 2, kFragment = i.value % 2;
        const uint32_t* pairs = inputs[kHalfSubstep / 4] + kHalfSubstep % 4;
        uint32_t operand[4];
        if constexpr (Codec::kHasAddends) {
          codec.template decode_addends<kFragment, kHalfSubstep>(operand);
          mma(strip.sums[0][kFragment], operand, __byte_perm(*pairs, 0, 0x1010), __byte_perm(*pairs, 0, 0x3232));
        } else if constexpr (kHalfSubstep % 2 == 0) {
          codec.template decode<kFragment, kHalfSubstep / 2>(operand);
          mma(strip.sums[0][kFragment], operand, pairs[0], pairs[1]);
        }
      });
    });
  }

  __device__ __forceinline__ void finish(BlockSums& sums) const {
#pragma unroll
    for (int i = 0; i < 8 * kStrips; ++i) sums[i / 8][i / 4 % 2][i % 4] = strips_[i / 8].sums[0][i / 4 % 2][i % 4];
  }

 private:
  Strip strips_[kStrips] = {};
};

// For a linear codebook, and up to kHalves times four rows.
template <int kHalves>
class LimbMultiplier {
  using Strip = StripSums<int, kHalves>;

 public:
  template <class Codec>
  __device__ __forceinline__ void add_step(const uint8_t* stage, int lane) {
    StepFactors<Codec::kWeights> limbs[kHalves];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      limbs[half] = {stage + swizzled(Format::kLimbs, 4 * half + lane / 8, lane % 8 * kChunkBytes), kSecondPlane};
#pragma unroll
      for (const uint4& plane : limbs[half].planes)
        unrolled<4>(
            [&](auto i) { limb_sums_[half] = __dp4a(int(word<i.value>(plane)), 0x01010101, limb_sums_[half]); });
    }
    for_each_strip<Codec>(strips_, stage, lane, [&](Strip& strip, const Codec& codec) LAGUNA_INLINED {
      multiply_limbs<kHalves>(strip.sums, codec, limbs);
    });
  }

  __device__ __forceinline__ void finish(BlockSums& sums, float centre, float gain, int lane) const {
    const int whole_centre = int(centre);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int high = 0, low = 0;
      if (half < kHalves) {
        int column = limb_sums_[half % kHalves];
        column += __shfl_xor_sync(kAllLanes, column, 1);
        column += __shfl_xor_sync(kAllLanes, column, 2);
        high = __shfl_sync(kAllLanes, column, lane % 4 * 8), low = __shfl_sync(kAllLanes, column, lane % 4 * 8 + 4);
      }
      const float rest = (256.0f * high + low) * ((whole_centre - centre) * gain);
      // Unsigned, since a sum may wrap round before its centre comes off.
      const auto centred = [&](uint32_t sum, uint32_t inputs) { return float(int(sum - whole_centre * inputs)); };
#pragma unroll
      for (int i = 0; i < 4 * kStrips; ++i) {
        const int* pair = strips_[i / 4].sums[half % kHalves][i / 2 % 2] + i % 2 * 2;
        sums[i / 4][i / 2 % 2][i % 2 * 2 + half] =
            half < kHalves ? fmaf(centred(pair[0], high), 256 * gain, fmaf(centred(pair[1], low), gain, rest)) : 0;
      }
    }
  }

 private:
  Strip strips_[kStrips] = {};
  int limb_sums_[kHalves] = {};
};

// Calls `body` with a new multiplier for that many rows and the codec's entry, and then fills `sums`.
template <class Codecs, class Body>
__device__ __forceinline__ void with_multiplier(int codec, int rows, BlockSums& sums, int lane, Body body) {
  const auto run = [&](auto multiplier) LAGUNA_INLINED {
    float centre = 0, gain = 0;
    LinearCodecs::with_codec(codec, [&](auto entry) LAGUNA_INLINED {
      body(multiplier, entry);
      using Codebook = typename decltype(entry)::Codec::Codebook;
      centre = Codebook::kLimbExcess, gain = Codebook::kLimbGain / kLimbsPerUnit;
    });
    multiplier.finish(sums, centre, gain, lane);
  };
  if constexpr (std::is_same_v<Codecs, TailCodecs> && LinearCodecs::kCount > 0) {
    if (LinearCodecs::kCount == TailCodecs::kCount || LinearCodecs::has(codec)) {
      return rows <= kLimbRows ? run(LimbMultiplier<1>{}) : run(LimbMultiplier<2>{});
    }
  }
  HalfMultiplier multiplier;
  Codecs::with_codec(codec, [&](auto entry) LAGUNA_INLINED {
    if constexpr (!decltype(entry)::Codec::kLinear) body(multiplier, entry);
  });
  multiplier.finish(sums);
}

}  // namespace laguna
