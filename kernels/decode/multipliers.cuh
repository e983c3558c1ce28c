// The arithmetic of the one-launch loop: how rotated rows are kept, and how one warp multiplies a strip by them.
#pragma once

#include "call.h"
#include "codecs/dispatch.cuh"
#include "codecs/limbs.cuh"
#include "decode/room.h"

namespace laguna {

// Where a warp's first square finds its rows.
struct StagedRows {
  const uint8_t* inputs;
  const BlockNote* notes;
  int row_bytes, rows;

  // Rows past the last repeat it, and their sums are never read.
  __device__ const uint8_t* row(int index) const { return inputs + min(index, rows - 1) * row_bytes; }
};

// A note is the same in all lanes. With kRepeats each input is stored twice.
template <bool kRepeats>
__device__ __forceinline__ BlockNote stage_halves(float4 values, float factor, uint8_t* block, bool wanted, int lane) {
  const uint2 halves = to_halves(values);
  if constexpr (kRepeats) {
    const auto twice = [](uint32_t pair) { return uint2{__byte_perm(pair, 0, 0x1010), __byte_perm(pair, 0, 0x3232)}; };
    uint8_t* first =
        block + lane / 16 * kInputBlockBytes + lane % 2 * 128 + lane / 4 % 4 * kChunkBytes + lane / 2 % 2 * 8;
    if (wanted) store(first, twice(halves.x)), store(first + 64, twice(halves.y));
    return {factor};
  }
  uint8_t* first = block + lane / 4 * 32 + lane % 2 * kChunkBytes + lane / 2 % 2 * 4;
  if (wanted) store(first, halves.x), store(first + 8, halves.y);
  return {factor, LinearCodecs::kCount > 0 ? warp_sum(halves) : 0};
}

// The planes follow one another.
template <int kPlanes>
__device__ __forceinline__ BlockNote stage_limbs(float4 values, float factor, uint8_t* block, bool wanted, int lane) {
  const float peak =
      warp_peak(larger(larger(fabsf(values.x), fabsf(values.y)), larger(fabsf(values.z), fabsf(values.w))));
  const RangeScale range(fmaxf(peak, kLeastIntegerPeak));
  uint8_t* step = block + lane / 16 * step_row_bytes(Format::kLimbs);
  const auto put = [&](int plane, int byte, auto limbs) {
    if (wanted) store(step + plane * kInputBlockBytes + byte, limbs);
  };
  const float4 scaled = values * (range.apply * kLimbsPerUnit);
  const int sum = kPlanes == 4   ? put_repeated_limbs(scaled, lane % 16 * 4, put)
                  : kPlanes == 2 ? put_pair_limbs(scaled, lane % 16 * 4, put)
                                 : put_limbs(scaled, lane % 16 * 4, put);
  // Fixed point has no NaN, so the factor carries it.
  factor = peak < INFINITY ? factor * range.undo / kLimbsPerUnit : NAN;
  return {factor, factor * __reduce_add_sync(kAllLanes, sum)};
}

// Any codec, against kGroups of 8 rows in fp16. A lane's eight pairs of a step lie together, as its MMAs take
// them: 0, 4, 1, 5 and so on.
template <class Codec, int kGroups, bool kRepeated>
class HalfRows {
  struct SquareSums {
    float sums[2][kGroups][4];
  };

 public:
  __device__ __forceinline__ HalfRows(const StagedRows& staged, int lane) : notes_(staged.notes + lane % 4 * 2) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      inputs_[group] = staged.row(group * kGroupRows + lane / 4) + lane % 4 * (kRepeated ? kChunkBytes : 32);
  }

  // A linear codebook's excess times the inputs' sum comes off ahead.
  __device__ __forceinline__ SquareSums begin() const {
    SquareSums square{};
    if constexpr (Codec::kLinear) {
#pragma unroll
      for (int i = 0; i < 8 * kGroups; ++i)
        square.sums[i % 2][i / 8][i / 2 % 4] =
            -Codec::Codebook::kHalfExcess * notes_[i / 8 * kGroupRows + i / 2 % 2].sum;
    }
    return square;
  }

  template <int kStepIndex>
  __device__ __forceinline__ void add_step(SquareSums& square, const Codec& codec) const {
    if constexpr (kRepeated) add_addends<kStepIndex>(square, codec);
    else add_weights<kStepIndex>(square, codec);
  }

  __device__ __forceinline__ void end(const SquareSums& square, int input_bytes, int notes) {
#pragma unroll
    for (int i = 0; i < 8 * kGroups; ++i) {
      float& sum = totals_.sums[i % 2][i / 8][i / 2 % 4];
      sum = fmaf(square.sums[i % 2][i / 8][i / 2 % 4], notes_[i / 8 * kGroupRows + i / 2 % 2].factor, sum);
    }
#pragma unroll
    for (const uint8_t*& next : inputs_) next += input_bytes;
    notes_ += notes;
  }

  // Of rows 2 * quarter and the next, in each group.
  __device__ __forceinline__ void finish(float4 (&rows)[2 * kGroups]) const {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const float *first = totals_.sums[0][i / 2] + i % 2, *second = totals_.sums[1][i / 2] + i % 2;
      rows[i] = {first[0], first[2], second[0], second[2]};
      if constexpr (Codec::kLinear) rows[i] = rows[i] * Codec::Codebook::kHalfGain;
    }
  }

 private:
  template <int kStepIndex>
  __device__ __forceinline__ void add_addends(SquareSums& square, const Codec& codec) const {
    static_assert(kGroups == 1);
    const StepFactors<4> inputs(inputs_[0] + kStepIndex * kInputBlockBytes, 4 * kChunkBytes);
    unrolled<2 * Codec::kAddendDepths>([&](auto i) LAGUNA_INLINED {
      constexpr int kDepth = i.value / 2, kFragment = i.value % 2;
      uint32_t operand[4];
      codec.template decode_addends<kFragment, kDepth>(operand);
      mma(square.sums[kFragment][0], operand, inputs.operand<kDepth, 0>(), inputs.operand<kDepth, 1>());
    });
  }

  template <int kStepIndex>
  __device__ __forceinline__ void add_weights(SquareSums& square, const Codec& codec) const {
    uint4 pairs[kGroups][2];
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i)
      pairs[i / 2][i % 2] =
          load<uint4>(inputs_[i / 2] + kStepIndex * step_row_bytes(Format::kHalf) + i % 2 * kChunkBytes);
    unrolled<2 * kSubsteps>([&](auto i) LAGUNA_INLINED {
      constexpr int kFragment = i.value / kSubsteps, kSubstep = i.value % kSubsteps;
      uint32_t operand[4];
      codec.template decode<kFragment, kSubstep>(operand);
#pragma unroll
      for (int group = 0; group < kGroups; ++group)
        mma(square.sums[kFragment][group], operand, word<kSubstep % 2 * 2>(pairs[group][kSubstep / 2]),
            word<kSubstep % 2 * 2 + 1>(pairs[group][kSubstep / 2]));
    });
  }

  const uint8_t* inputs_[kGroups];
  const BlockNote* notes_;
  SquareSums totals_{};
};

// A linear codebook, against four rows in Format::kLimbs.
template <class Codec, int kPlanes>
class LimbRows {
  struct SquareSums {
    int sums[2][4];
  };

 public:
  __device__ __forceinline__ LimbRows(const StagedRows& staged, int lane)
      : inputs_(staged.row(lane / 8) + lane % 8 * kChunkBytes), notes_(staged.notes + lane % 4) {}

  __device__ __forceinline__ SquareSums begin() const { return {}; }

  template <int kStepIndex>
  __device__ __forceinline__ void add_step(SquareSums& square, const Codec& codec) const {
    const StepFactors<kPlanes> limbs[1] = {
        {inputs_ + kStepIndex * step_row_bytes(Format::kLimbs), kInputBlockBytes},
    };
    multiply_limbs<1>(&square.sums, codec, limbs);
  }

  // A square's sums stay just below 2^31.
  __device__ __forceinline__ void end(const SquareSums& square, int input_bytes, int notes) {
    const BlockNote note = *notes_;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t high = square.sums[i / 2][i % 2 * 2], low = square.sums[i / 2][i % 2 * 2 + 1];
      totals_[i] = fmaf(float(int(256 * high + low)), note.factor, totals_[i]);
    }
    input_sum_ += note.sum;
    inputs_ += input_bytes, notes_ += notes;
  }

  // Of row `quarter`.
  __device__ __forceinline__ void finish(float4 (&rows)[2]) const {
    using Codebook = typename Codec::Codebook;
    const float less = input_sum_ * (-Codebook::kLimbExcess * Codebook::kLimbGain);
    rows[0] = rows[1] =
        multiply_add({totals_[0], totals_[1], totals_[2], totals_[3]}, Codebook::kLimbGain, {less, less, less, less});
  }

 private:
  const uint8_t* inputs_;
  const BlockNote* notes_;
  float totals_[4] = {}, input_sum_ = 0;
};

}  // namespace laguna
