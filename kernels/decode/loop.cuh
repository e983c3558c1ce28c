// A few rows times one block of a trellis, over some of its depth, by one thread block and with no kernel before it.
// It knows nothing of where rows come from or go, so a linear layer and an expert can both stand on it.
//
//                   step 0   step 1   step 2  ...
//     warps 0-3     ======            ======          a warp decodes one strip of its steps, and feeds
//     warps 4-7              ======                   its own ring, so the loop has no barrier
//
// Each 128 inputs of a row have their own power of two, so no warp waits for a whole row's peak.
#pragma once

#include "call.h"
#include "codecs/dispatch.cuh"
#include "decode/room.h"
#include "rotation.cuh"

namespace laguna {

struct DecodeTask {
  const uint8_t* weights;  // the first step's
  const Half* suh;         // the first input's
  int codec, step_bytes;
  int input_blocks, rows;
};

// kGroups of 8 rows. Call the three steps in their order, from every thread.
template <int kGroups>
class DecodeLoop {
 public:
  // Weights do not depend on the previous kernel, so this may come before `pdl_wait`.
  __device__ __forceinline__ DecodeLoop(const DecodeTask& task, const DecodeRoom& room)
      : task_(task), room_(room), lane_(threadIdx.x % kWarp), warp_(__shfl_sync(kAllLanes, threadIdx.x / kWarp, 0)) {
    const int strip_bytes = task.step_bytes / kStrips;
    source_ = task.weights + warp_ * strip_bytes + lane_ * kChunkBytes;
#pragma unroll
    for (int stage = 0; stage < kDecodeStages; ++stage) {
#pragma unroll
      for (int done = 0; done < AllCodecs::kMaxStepBytes / kStrips; done += kCopyBytes)
        copy_async_if(stage < task.input_blocks && done + lane_ * kChunkBytes < strip_bytes,
                      ring(warp_) + stage * strip_bytes + done + lane_ * kChunkBytes, source_ + done);
      commit_copies();
      source_ += kDecodeTeams * task.step_bytes;
    }
#pragma unroll 1
    for (int line = threadIdx.x; line < 2 * task.input_blocks; line += blockDim.x) prefetch_line(task.suh + 64 * line);
  }

  // `read(row, block)` gives a lane's four inputs, in the model's dtype.
  template <class Read>
  __device__ __forceinline__ void rotate_inputs(Read read, bool is_bfloat16) const {
    if (kGroups == 1 && (task_.rows == 1 || task_.rows * task_.input_blocks <= kDecodeWarps))
      rotate_in_batches<1>(read, is_bfloat16);
    else rotate_in_batches<4>(read, is_bfloat16);
    __syncthreads();
  }

  __device__ __forceinline__ void multiply() {
    float sums[2][kGroups][4] = {};
    AllCodecs::with_codec(task_.codec, [&](auto entry) LAGUNA_INLINED {
      using Codec = typename decltype(entry)::Codec;
      multiply_steps<Codec>(sums);
      if constexpr (Codec::kLinear) gain_ = kLinearGain;
    });
    __syncwarp();
    uint8_t* target = ring(warp_) + lane_ % 4 * 2 * kSumRowBytes + trellis_channel(lane_ / 4 * 4) * sizeof(float);
    unrolled<4 * kGroups>([&](auto i) LAGUNA_INLINED {
      constexpr int kGroup = i.value / 4, kOddRow = i.value % 2, kHalf = i.value / 2 % 2;
      store(target + (kGroup * kGroupRows + kOddRow) * kSumRowBytes + trellis_channel(kHalf) * sizeof(float),
            float2{sums[0][kGroup][i.value % 4], sums[1][kGroup][i.value % 4]});
    });
    __syncthreads();
  }

  // A whole warp asks for one row. Lane l gets channels 4l .. 4l + 3, still to be rotated.
  __device__ __forceinline__ float4 row_sums(int row) const {
    float4 total{};
#pragma unroll
    for (int team = 0; team < kDecodeTeams; ++team)
      total = total + load<float4>(ring(team * kStrips + lane_ / 8) + row * kSumRowBytes + lane_ % 8 * sizeof(float4));
    return total * gain_;
  }

 private:
  static constexpr int kCopyBytes = kWarp * kChunkBytes, kRows = kGroups * kGroupRows;
  static_assert(kDecodeTeams == kBlockSteps, "a team takes one step of each block of inputs");

  __device__ uint8_t* ring(int warp) const { return shared_memory() + warp * room_.ring_bytes; }
  __device__ BlockNote* notes() const { return reinterpret_cast<BlockNote*>(shared_memory() + room_.notes); }

  // A batch is some rows of one block. Their rotations hide one another's latency, and the next batch's loads.
  template <int kBatch, class Read>
  __device__ __forceinline__ void rotate_in_batches(Read read, bool is_bfloat16) const {
    const Rotation<false> rotate(lane_);
    // A block's batches of several rows are counted up to a power of two, which saves dividing.
    const int row_shift = 32 - __clz((task_.rows - 1) / kBatch);
    const auto block_of = [&](int batch) { return kBatch == 1 ? batch / task_.rows : batch >> row_shift; };
    const auto row_of = [&](int batch) {
      return kBatch == 1 ? batch % task_.rows : (batch & ((1 << row_shift) - 1)) * kBatch;
    };
    uint2 next[kBatch], next_suh;
    const auto fetch = [&](int batch) {
      if (block_of(batch) >= task_.input_blocks) return false;
      next_suh = load<uint2>(task_.suh + block_of(batch) * kBlock + 4 * lane_);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) next[i] = read(min(row_of(batch) + i, task_.rows - 1), block_of(batch));
      return true;
    };
    int batch = warp_;
#pragma unroll 1
    for (bool more = fetch(batch); more;) {
      const int block = block_of(batch), row = row_of(batch);
      const float4 suh = from_halves(next_suh);
      float4 scaled[kBatch];
      if (is_bfloat16) unrolled<kBatch>([&](auto i) { scaled[i.value] = from_model(next[i.value], true) * suh; });
      else unrolled<kBatch>([&](auto i) { scaled[i.value] = from_model(next[i.value], false) * suh; });
      more = fetch(batch += kDecodeWarps);
      uint8_t* target = shared_memory() + room_.inputs + row * room_.row_bytes + block * kInputBlockBytes + 8 * lane_;
      BlockNote* note = notes() + block * kRows + row;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const RangeScale range(warp_peak(peak_of(scaled[i])));
        const uint2 rotated = to_halves(rotate(to_halves(scaled[i] * range.apply)));
        const float sum = warp_sum(rotated);
        if (row + i < task_.rows) store(target + i * room_.row_bytes, rotated);
        if (lane_ == 0) store(note + i, float2{range.undo, sum});
      }
    }
  }

  template <class Codec>
  __device__ __forceinline__ void multiply_steps(float (&sums)[2][kGroups][4]) {
    // A lane's 16 inputs lie together. Rows past the last repeat it, and their sums are never read.
    const uint8_t* inputs[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      inputs[group] = shared_memory() + room_.inputs +
                      min(group * kGroupRows + lane_ / 4, task_.rows - 1) * room_.row_bytes +
                      2 * (warp_ / kStrips * kStep + lane_ % 4 * 16);
    const BlockNote* row_notes = notes() + lane_ % 4 * 2;
    // A linear codebook's offset times the inputs' sum comes off ahead, half in each team.
    float offset = 0;
    if constexpr (Codec::kLinear) offset = -(Codec::Codebook::kHalfOffset + Codec::Codebook::kCentre) / kDecodeTeams;
    uint8_t* const first = ring(warp_);
    uint8_t* stage = first;
#pragma unroll 1
    for (int left = task_.input_blocks; left > 0; --left, row_notes += kRows) {
      await_copies<kDecodeStages - 1>();
      __syncwarp();
      const Codec codec(stage, lane_);
      __syncwarp();
#pragma unroll
      for (int done = 0; done < Codec::kStripBytes; done += kCopyBytes) {
        const bool inside = done + kCopyBytes <= Codec::kStripBytes || done + lane_ * kChunkBytes < Codec::kStripBytes;
        copy_async_if(left > kDecodeStages && inside, stage + done + lane_ * kChunkBytes, source_ + done);
      }
      commit_copies();
      source_ += kDecodeTeams * Codec::kStepBytes;
      stage = stage == first + (kDecodeStages - 1) * Codec::kStripBytes ? first : stage + Codec::kStripBytes;

      uint4 pairs[kGroups][2];
      float4 two_notes[kGroups];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        pairs[group][0] = load<uint4>(inputs[group]), pairs[group][1] = load<uint4>(inputs[group] + kChunkBytes);
        inputs[group] += kInputBlockBytes;
        two_notes[group] = load<float4>(row_notes + group * kGroupRows);
      }
      unrolled<2>([&](auto fragment) LAGUNA_INLINED {
        float step[kGroups][4] = {};
        if constexpr (Codec::kLinear) {
#pragma unroll
          for (int i = 0; i < 4 * kGroups; ++i)
            step[i / 4][i % 4] = offset * (i % 2 ? two_notes[i / 4].w : two_notes[i / 4].y);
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
          float& sum = sums[fragment.value][i / 4][i % 4];
          sum = fmaf(step[i / 4][i % 4], i % 2 ? two_notes[i / 4].z : two_notes[i / 4].x, sum);
        }
      });
    }
  }

  template <int kIndex>
  __device__ static uint32_t word(const uint4& words) {
    return kIndex == 0 ? words.x : kIndex == 1 ? words.y : kIndex == 2 ? words.z : words.w;
  }

  const DecodeTask task_;
  const DecodeRoom& room_;
  const int lane_, warp_;
  const uint8_t* source_;
  float gain_ = 1;  // of the codec's decoded values
};

}  // namespace laguna
