// A few rows times some consecutive squares of one matrix, by one thread block and with no kernel before it.
// A square is 128 inputs of one block of outputs. The loop knows nothing of where rows come from or go,
// so linear layers and experts both stand on it.
//
//                   square 0   square 1   square 2  ...
//     warps 0-3     ========              ========        a warp decodes one strip of its squares, and feeds
//     warps 4-7                ========                   its own ring, so the loop has no barrier
//
// Each 128 inputs of a row have their own power of two, so no warp waits for a whole row's peak.
#pragma once

#include "decode/multipliers.cuh"

namespace laguna {

struct DecodeTask {
  const uint8_t* weights;  // the first square's
  int codec, step_bytes;
  int squares, rows;
};

// How rows are kept. Each choice takes more shared memory than the one before, and fewer instructions.
enum class RowForms {
  kHalves,
  kLimbs,     // for linear codebooks, and so at most kLimbRows rows
  kRepeated,  // the same, and every trellis leaves its addends to the tensor core, against inputs repeated ahead
};

// One block of a row, in a warp. Lane l has inputs 4l .. 4l + 3, within fp16's range.
struct StagedBlock {
  int row, block;
  bool wanted;
  float factor;  // undoes what brought them there
  float4 values;
};

// Every thread makes it. Warps `stage` the rows and meet; then all `multiply`, for one block of outputs at a time.
template <int kGroups, RowForms kForms>
class DecodeLoop {
  static constexpr bool kInLimbs = kForms != RowForms::kHalves && LinearCodecs::kCount > 0;
  static constexpr bool kRepeats = kForms == RowForms::kRepeated;
  static constexpr int kMul1Planes = kRepeats ? 4 : 1;

  template <class Codec>
  using Multiplier =
      std::conditional_t<kInLimbs && Codec::kLinear, LimbRows<Codec, Codec::kWeights == 2 ? 2 : kMul1Planes>,
                         HalfRows<Codec, kGroups, kRepeats && Codec::kHasAddends>>;

 public:
  static constexpr int kBlockBytes =
      (kInLimbs ? std::max(AllCodecs::kMostWeightsAWord, kMul1Planes) : 1 + kRepeats) * kInputBlockBytes;

  // Weights do not depend on the previous kernel, so this may come before `pdl_wait`.
  __device__ __forceinline__ DecodeLoop(const DecodeTask& task, const DecodeRoom& room)
      : room_(room),
        codec_(task.codec),
        rows_(task.rows),
        lane_(threadIdx.x % kWarp),
        warp_(__shfl_sync(kAllLanes, threadIdx.x / kWarp, 0)),
        skipped_(warp_ / kStrips),
        unfetched_((task.squares - skipped_ + 1) / kDecodeTeams) {
    const int strip_bytes = task.step_bytes / kStrips;
    source_ =
        task.weights + skipped_ * kBlockSteps * task.step_bytes + warp_ % kStrips * strip_bytes + lane_ * kChunkBytes;
#pragma unroll 1
    for (int stage = 0; stage <= is_deep(strip_bytes); ++stage)
      fetch<AllCodecs::kMaxStepBytes / kStrips>(ring() + stage * kBlockSteps * strip_bytes, strip_bytes);
  }

  template <int kBatch>
  __device__ __forceinline__ void stage(const StagedBlock (&blocks)[kBatch]) const {
    const auto each = [&](auto stage_one) LAGUNA_INLINED {
#pragma unroll
      for (const StagedBlock& given : blocks) {
        uint8_t* target = shared_memory() + room_.inputs + given.row * room_.row_bytes + given.block * kBlockBytes;
        const BlockNote note = stage_one(given.values, given.factor, target, given.wanted, lane_);
        if (given.wanted && lane_ == 0) notes()[given.block * kTableRows + given.row] = note;
      }
    };
    if (in_limbs() && AllCodecs::weights_a_word(codec_) == 2)
      each([](auto... given) LAGUNA_INLINED { return stage_limbs<2>(given...); });
    else if (in_limbs()) each([](auto... given) LAGUNA_INLINED { return stage_limbs<kMul1Planes>(given...); });
    else if (kRepeats && (HotCodecs::kCount == 0 || TailCodecs::has(codec_)))
      each([](auto... given) LAGUNA_INLINED { return stage_halves<true>(given...); });
    else each([](auto... given) LAGUNA_INLINED { return stage_halves<false>(given...); });
  }

  // Limbs find their own range, in all of fp32's.
  __device__ __forceinline__ bool in_limbs() const {
    return kInLimbs && (LinearCodecs::kCount == AllCodecs::kCount || LinearCodecs::has(codec_));
  }

  // Sums the next squares, whose inputs are the staged blocks from `first_block` on.
  __device__ __forceinline__ void multiply(int first_block, int squares, bool is_trellis = true) {
    const int block = first_block + skipped_, turns = (squares - skipped_ + 1) / kDecodeTeams;
    skipped_ ^= squares % kDecodeTeams;
    const StagedRows staged{shared_memory() + room_.inputs + block * kBlockBytes, notes() + block * kTableRows,
                            room_.row_bytes, rows_};
    float4 sums[2 * kGroups];
    AllCodecs::with_codec(codec_, [&](auto entry) LAGUNA_INLINED {
      using Codec = typename decltype(entry)::Codec;
      Multiplier<Codec> multiplier(staged, lane_);
      multiply_squares<Codec>(multiplier, turns);
      multiplier.finish(sums);
    });
    __syncthreads();  // the last block's sums have been read, and so have the rings
    const int position = lane_ / 4 * 4;
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int row = in_limbs() ? lane_ % 4 + 4 * i : i / 2 * kGroupRows + lane_ % 4 * 2 + i % 2;
      if (row >= rows_) continue;
      float* strip = sums_of(warp_, row);
      if (is_trellis) {
        store(strip + trellis_channel(position), float2{sums[i].x, sums[i].z});
        store(strip + trellis_channel(position + 1), float2{sums[i].y, sums[i].w});
      } else {
        store(strip + position, sums[i]);
      }
    }
    __syncthreads();
  }

  // A whole warp asks for one row. Lane l gets channels 4l .. 4l + 3, a trellis's still to be rotated.
  __device__ __forceinline__ float4 row_sums(int row) const {
    const auto of_team = [&](int team) {
      return load<float4>(sums_of(team * kStrips + lane_ / 8, row) + lane_ % 8 * 4);
    };
    return of_team(0) + of_team(1);
  }

 private:
  static constexpr int kCopyBytes = kWarp * kChunkBytes, kTableRows = kGroups * kGroupRows;
  static_assert(kDecodeTeams == 2 && kBlockSteps == 2);

  __device__ uint8_t* ring() const { return shared_memory() + warp_ * room_.ring_bytes; }
  __device__ BlockNote* notes() const { return reinterpret_cast<BlockNote*>(shared_memory() + room_.notes); }
  __device__ float* sums_of(int warp, int row) const {
    return reinterpret_cast<float*>(shared_memory() + room_.sums + (warp * rows_ + row) * kSumRowBytes);
  }
  __device__ bool is_deep(int strip_bytes) const { return 2 * kBlockSteps * strip_bytes <= room_.ring_bytes; }

  // Starts to copy this warp's strips of its next square.
  template <int kMostBytes>
  __device__ __forceinline__ void fetch(uint8_t* stage, int strip_bytes) {
#pragma unroll
    for (int done = 0; done < kMostBytes; done += kCopyBytes) {
      const bool wanted =
          unfetched_ > 0 && (done + kCopyBytes <= strip_bytes || done + lane_ * kChunkBytes < strip_bytes);
#pragma unroll
      for (int step = 0; step < kBlockSteps; ++step)
        copy_async_if(wanted, stage + step * strip_bytes + done + lane_ * kChunkBytes,
                      source_ + step * kStrips * strip_bytes + done);
    }
    commit_copies();
    source_ += kDecodeTeams * kBlockSteps * kStrips * strip_bytes, --unfetched_;
  }

  template <class Codec>
  __device__ __forceinline__ void multiply_squares(Multiplier<Codec>& multiplier, int turns) {
    // Registers hold both steps of a square, unless the rate is high.
    constexpr bool kRefillsFirst = Codec::kStripBytes <= 1024;
    const bool deep = is_deep(Codec::kStripBytes);
#pragma unroll 1
    for (; turns > 0; --turns) {
      uint8_t* stage = ring() + stage_;
      if (deep) await_copies<1>();
      else await_copies<0>();
      __syncwarp();
      const Codec first(stage, lane_);
      auto sums = multiplier.begin();
      if constexpr (!kRefillsFirst) multiplier.template add_step<0>(sums, first);
      const Codec second(stage + Codec::kStripBytes, lane_);
      __syncwarp();
      fetch<Codec::kStripBytes>(stage, Codec::kStripBytes);
      stage_ ^= deep ? kBlockSteps * Codec::kStripBytes : 0;
      if constexpr (kRefillsFirst) multiplier.template add_step<0>(sums, first);
      multiplier.template add_step<1>(sums, second);
      multiplier.end(sums, kDecodeTeams * kBlockBytes, kDecodeTeams * kTableRows);
    }
  }

  const DecodeRoom& room_;
  const int codec_, rows_, lane_, warp_;
  int skipped_;  // 1 if the next square is the other team's
  int unfetched_, stage_ = 0;
  const uint8_t* source_;
};

}  // namespace laguna
