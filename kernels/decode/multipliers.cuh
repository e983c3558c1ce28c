// The arithmetic of the one-launch loop: how rotated rows are kept, and how one warp multiplies a strip by them.
#pragma once

#include "call.h"
#include "codecs/dispatch.cuh"
#include "decode/room.h"

namespace laguna {

// Where a warp's first step finds its rows.
struct StagedRows {
  const uint8_t* inputs;
  const BlockNote* notes;
  int row_bytes, rows;

  // Rows past the last repeat it, and their sums are never read.
  __device__ const uint8_t* row(int index) const { return inputs + min(index, rows - 1) * row_bytes; }
};

// The lane's sums of one row are outputs 4 * group .. + 3 of its strip, in a trellis's order.
__device__ __forceinline__ void store_sums(uint8_t* rows, int row, float4 sums, int lane) {
  float* first = reinterpret_cast<float*>(rows + row * kSumRowBytes) + trellis_channel(lane / 4 * 4);
  store(first, float2{sums.x, sums.z});
  store(first + trellis_channel(1), float2{sums.y, sums.w});
}

template <int kIndex>
__device__ __forceinline__ uint32_t word(const uint4& words) {
  return kIndex == 0 ? words.x : kIndex == 1 ? words.y : kIndex == 2 ? words.z : words.w;
}

// Any codec, against kGroups of 8 rows in fp16.
template <int kGroups>
class HalfRows {
 public:
  using Codecs = AllCodecs;
  static constexpr int kRows = kGroups * kGroupRows, kTableRows = kRows;

  // A warp stages one row's block. Its note is the same in all lanes.
  __device__ __forceinline__ static BlockNote stage(float4 rotated, float factor, uint8_t* block, bool wanted,
                                                    int lane) {
    const uint2 halves = to_halves(rotated);
    if (wanted) store(block + 8 * lane, halves);
    return {factor, warp_sum(halves)};
  }

  // A lane's 16 inputs lie together.
  __device__ __forceinline__ HalfRows(const StagedRows& staged, int lane) : notes_(staged.notes + lane % 4 * 2) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      inputs_[group] = staged.row(group * kGroupRows + lane / 4) + lane % 4 * 32;
  }

  template <class Codec>
  __device__ __forceinline__ void add_step(const Codec& codec) {
    uint4 pairs[kGroups][2];
    float4 two_notes[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      pairs[group][0] = load<uint4>(inputs_[group]), pairs[group][1] = load<uint4>(inputs_[group] + kChunkBytes);
      two_notes[group] = load<float4>(notes_ + group * kGroupRows);
      inputs_[group] += kInputBlockBytes;
    }
    notes_ += kTableRows;
    unrolled<2>([&](auto fragment) LAGUNA_INLINED {
      float step[kGroups][4] = {};
      if constexpr (Codec::kLinear) {
        // The codebook's offset times the inputs' sum comes off ahead, an equal share in each team.
        constexpr float kOffset = -(Codec::Codebook::kHalfOffset + Codec::Codebook::kCentre) / kDecodeTeams;
#pragma unroll
        for (int i = 0; i < 4 * kGroups; ++i)
          step[i / 4][i % 4] = kOffset * (i % 2 ? two_notes[i / 4].w : two_notes[i / 4].y);
      }
      unrolled<kSubsteps>([&](auto substep) LAGUNA_INLINED {
        uint32_t operand[4];
        codec.template decode<decltype(fragment)::value, substep.value>(operand);
#pragma unroll
        for (int group = 0; group < kGroups; ++group)
          mma(step[group], operand, word<substep.value>(pairs[group][0]), word<substep.value>(pairs[group][1]));
      });
#pragma unroll
      for (int i = 0; i < 4 * kGroups; ++i) {
        float& sum = sums_[fragment.value][i / 4][i % 4];
        sum = fmaf(step[i / 4][i % 4], i % 2 ? two_notes[i / 4].z : two_notes[i / 4].x, sum);
      }
    });
  }

  __device__ __forceinline__ void finish(uint8_t* rows, int lane) const {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int group = i / 2, odd = i % 2;
      store_sums(rows, group * kGroupRows + lane % 4 * 2 + odd,
                 {sums_[0][group][odd], sums_[0][group][2 + odd], sums_[1][group][odd], sums_[1][group][2 + odd]},
                 lane);
    }
  }

 private:
  const uint8_t* inputs_[kGroups];
  const BlockNote* notes_;
  float sums_[2][kGroups][4] = {};
};

// A linear codebook, against four rows in Format::kLimbs. The hashed word's four bytes go straight to an int8 MMA,
// whose eight columns are the rows' two limbs. That saves a third of the instructions.
class LimbRows {
 public:
  using Codecs = LinearCodecs;
  static constexpr int kRows = kLimbRows, kTableRows = kGroupRows;

  __device__ __forceinline__ static BlockNote stage(float4 rotated, float factor, uint8_t* block, bool wanted,
                                                    int lane) {
    // Adding this leaves the rounded value in a float's last bits, and 128 more, so that its low byte can be signed.
    constexpr float kRounder = (3 << 22) + 128;
    const float peak =
        warp_peak(larger(larger(fabsf(rotated.x), fabsf(rotated.y)), larger(fabsf(rotated.z), fabsf(rotated.w))));
    const RangeScale range(fmaxf(peak, 1));
    const uint4 fixed =
        bit_cast<uint4>(multiply_add(rotated, range.apply * kLimbsPerUnit, {kRounder, kRounder, kRounder, kRounder}));
    const uint32_t first = __byte_perm(fixed.x, fixed.y, 0x5140), second = __byte_perm(fixed.z, fixed.w, 0x5140);
    uint8_t* high = block + lane / 16 * step_row_bytes(Format::kLimbs) + lane % 16 * 4;
    if (wanted)
      store(high, __byte_perm(first, second, 0x7632)),
          store(high + kStep, __byte_perm(first, second, 0x5410) ^ 0x80808080);
    const int sum =
        __reduce_add_sync(kAllLanes, fixed.x + fixed.y + fixed.z + fixed.w - 4 * bit_cast<uint32_t>(kRounder));
    // Fixed point has no NaN, so the factor carries it.
    return {peak < INFINITY ? factor * range.undo / kLimbsPerUnit : NAN, float(sum)};
  }

  __device__ __forceinline__ LimbRows(const StagedRows& staged, int lane)
      : inputs_(staged.row(lane / 8) + lane % 8 * kChunkBytes), notes_(staged.notes + lane % 4) {}

  template <class Codec>
  __device__ __forceinline__ void add_step(const Codec& codec) {
    const uint4 limbs = load<uint4>(inputs_);
    const BlockNote note = *notes_;
    inputs_ += kInputBlockBytes, notes_ += kTableRows;
    const int excess = __float2int_rn(note.sum * (-Codec::Codebook::kCentre / kDecodeTeams));
    int step[2][4] = {{0, excess, 0, excess}, {0, excess, 0, excess}};
    unrolled<4 * kSubsteps>([&](auto i) LAGUNA_INLINED {
      constexpr int kHalfSubstep = i.value / 2, kFragment = i.value % 2,
                    kChannel = 8 * (kHalfSubstep % 2) + 2 * (kHalfSubstep / 2);
      const auto repeated = [&](int odd) {
        return __byte_perm(word<kChannel / 4>(limbs), 0, 0x1111 * (kChannel % 4 + odd));
      };
      uint32_t operand[4];
      codec.template decode_addends<kFragment, kHalfSubstep>(operand);
      mma_unsigned(step[kFragment], operand, repeated(0), repeated(1));
    });
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Unsigned, since the high limb's sum may wrap round until the excess comes off.
      const uint32_t high = step[i / 2][i % 2 * 2], low = step[i / 2][i % 2 * 2 + 1];
      sums_[i] = fmaf(float(int(256 * high + low)), note.factor, sums_[i]);
    }
  }

  __device__ __forceinline__ void finish(uint8_t* rows, int lane) const {
    store_sums(rows, lane % 4, {sums_[0], sums_[1], sums_[2], sums_[3]}, lane);
  }

 private:
  const uint8_t* inputs_;
  const BlockNote* notes_;
  float sums_[4] = {};
};

}  // namespace laguna
