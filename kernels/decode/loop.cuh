// A few rows times one block of a trellis, over some of its depth, by one thread block and with no kernel before it.
// It knows nothing of where rows come from or go, so a linear layer and an expert can both stand on it.
//
//                   step 0   step 1   step 2  ...
//     warps 0-3     ======            ======          a warp decodes one strip of its steps, and feeds
//     warps 4-7              ======                   its own ring, so the loop has no barrier
//
// Each 128 inputs of a row have their own power of two, so no warp waits for a whole row's peak.
#pragma once

#include "decode/multipliers.cuh"
#include "rotation.cuh"

namespace laguna {

struct DecodeTask {
  const uint8_t* weights;  // the first step's
  const Half* suh;         // the first input's
  int codec, step_bytes;
  int input_blocks, rows;
};

// Every thread makes it, and calls `rotate_inputs` and then `multiply`.
template <class Multiplier>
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
      for (int done = 0; done < Multiplier::Codecs::kMaxStepBytes / kStrips; done += kCopyBytes)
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
    if (Multiplier::kRows <= kGroupRows && (task_.rows == 1 || task_.rows * task_.input_blocks <= kDecodeWarps))
      rotate_in_batches<1>(read, is_bfloat16);
    else rotate_in_batches<4>(read, is_bfloat16);
    __syncthreads();
  }

  __device__ __forceinline__ void multiply() {
    const uint8_t* inputs = shared_memory() + room_.inputs + warp_ / kStrips * (kInputBlockBytes / kBlockSteps);
    Multiplier multiplier({inputs, notes(), room_.row_bytes, task_.rows}, lane_);
    Multiplier::Codecs::with_codec(task_.codec, [&](auto entry) LAGUNA_INLINED {
      using Codec = typename decltype(entry)::Codec;
      multiply_steps<Codec>(multiplier);
      if constexpr (Codec::kLinear) gain_ = kLinearGain;
    });
    __syncwarp();
    multiplier.finish(ring(warp_), lane_);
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
  static constexpr int kCopyBytes = kWarp * kChunkBytes;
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
      uint8_t* target = shared_memory() + room_.inputs + row * room_.row_bytes + block * kInputBlockBytes;
      BlockNote* row_notes = notes() + block * Multiplier::kTableRows + row;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const RangeScale range(warp_peak(peak_of(scaled[i])));
        const BlockNote note = Multiplier::stage(rotate(to_halves(scaled[i] * range.apply)), range.undo,
                                                 target + i * room_.row_bytes, row + i < task_.rows, lane_);
        if (lane_ == 0) row_notes[i] = note;
      }
    }
  }

  template <class Codec>
  __device__ __forceinline__ void multiply_steps(Multiplier& multiplier) {
    uint8_t* const first = ring(warp_);
    uint8_t* stage = first;
#pragma unroll 1
    for (int left = task_.input_blocks; left > 0; --left) {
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
      multiplier.add_step(codec);
    }
  }

  const DecodeTask task_;
  const DecodeRoom& room_;
  const int lane_, warp_;
  const uint8_t* source_;
  float gain_ = 1;  // of the codec's decoded values
};

}  // namespace laguna
