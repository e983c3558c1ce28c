// How a warp of the streaming kernel finds its steps, and copies them into its ring.
#pragma once

#include <algorithm>
#include <platform/hopper.cuh>

#include "gemm/stream_steps.cuh"

namespace laguna {
namespace {

constexpr int kWarps = 4;
constexpr int kCopyBytes = kChunkBytes * kWarp;

// A row of results on its way to a rotation. The padding avoids bank conflicts.
constexpr int kResultRowBytes = 2 * kBlock + 16;

template <bool kHot>
using CodecsOf = std::conditional_t<kHot, HotCodecs, TailCodecs>;

constexpr int kPairStageBytes = AllCodecs::kMostWeightsAWord == 2 ? kSecondPlane + kStreamInputBytes : 0;
constexpr int kStageBytes =
    ceil_div(std::max({kStreamInputBytes + AllCodecs::kMaxStepBytes, kPairStageBytes, kStreamRows * kResultRowBytes}),
             128) *
    128;

constexpr int kSegments = 8, kSegmentLanes = kWarp / kSegments;

// One class's steps, and a thread block's share of them.
struct Share {
  const Tile* tiles;
  const int* input_rows;
  int units, begin, end;
};

// Some consecutive steps of one unit.
struct alignas(16) Segment {
  const uint8_t *weights, *inputs;
  int steps, step_bytes, input_step_bytes;
  int16_t codec;
  bool adds_bias;
  int first, slot;
  int16_t rows, part, block, result_block;
  uint32_t row_chunks[kStreamRows];
};

// Whether a step's weights come in one bulk copy, which can tell L2 not to keep them. Other codecs gain nothing.
template <int kStages>
constexpr bool kCopiesInBulk =
    LAGUNA_ARCH >= 90 && !kIsForSmallCard && kStages > 1 && LinearCodecs::kCount == AllCodecs::kCount;

// A warp's shared memory. It looks up several segments at once, which keeps that out of the loop.
// A step takes longer than a copy, so two stages are enough. A small card has room for one, and there
// the next step waits in L2.
template <int kStages>
struct alignas(128) Ring {
  uint8_t stages[kStages][kStageBytes];
  Segment segments[kSegments];
  Barrier filled[kStages];  // by bulk copies
};

// Lists the warp's segments from its `first_turn`-th unit on, and returns their number.
template <bool kHot>
__device__ __forceinline__ int list_segments(Segment* segments, const Gemm& gemm, const Share& share, int first_turn,
                                             int warp, int lane) {
  const Matrices& sizes = kHot ? gemm.hot : gemm.tail;
  const int turn = first_turn + lane / kSegmentLanes, start = turn * sizes.steps;
  const unsigned unit = min(turn * kWarps + warp, share.units - 1), matrix = unit / sizes.blocks;
  const int block = unit % sizes.blocks, part_index = matrix % sizes.parts;
  const Tile tile = share.tiles[matrix / sizes.parts];
  const int rows[2] = {lane % kSegmentLanes, lane % kSegmentLanes + kSegmentLanes};
  uint32_t chunks[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    chunks[i] = gemm.input_rows ? gathered_chunk(gemm, share.input_rows, tile.first + min(rows[i], tile.rows - 1))
                                : rows[i] * (kStreamRowBytes / kChunkBytes);
  }
  const Part part(gemm, kHot, tile.slot, part_index);
  const int first_step = max(share.begin - start, 0), steps = min(share.end - start, part.steps) - first_step;
  const bool exists = turn * kWarps + warp < share.units && block < part.blocks && steps > 0;
  const uint32_t existing = __ballot_sync(kAllLanes, exists);
  if (exists) {
    Segment& segment = segments[__popc(existing & ((1u << lane) - 1)) / kSegmentLanes];
    segment.row_chunks[rows[0]] = chunks[0], segment.row_chunks[rows[1]] = chunks[1];
    if (rows[0] == 0) {
      const int input_step_bytes = gemm.input_rows ? kStreamRowBytes : tile.rows * kStreamRowBytes;
      segment.weights = part.block_weights(block) + first_step * part.step_bytes;
      segment.inputs = part.inputs(gemm, tile) + first_step * input_step_bytes +
                       (AllCodecs::weights_a_word(part.codec) - 1) * gemm.plane_bytes;
      segment.adds_bias = first_step == 0 && part_index == 0;
      segment.steps = steps, segment.step_bytes = part.step_bytes, segment.input_step_bytes = input_step_bytes,
      segment.codec = part.codec;
      segment.first = tile.first, segment.slot = tile.slot, segment.rows = tile.rows;
      segment.part = part_index, segment.block = block,
      segment.result_block = part.result_block + block * part.result_step;
    }
  }
  __syncwarp();
  return __popc(existing) / kSegmentLanes;
}

// Walks a warp's steps ahead of the arithmetic, copying each into the ring.
template <bool kHot, int kStages>
class Loader {
  static constexpr int kRowLanes = kStreamRowBytes / kChunkBytes, kTurnRows = kWarp / kRowLanes;
  static constexpr int kTurns = kStreamRows / kTurnRows;

 public:
  __device__ Loader(const Gemm& gemm, const Segment* first, int count, int lane) : next_(first), end_(first + count) {
    enter_segment(gemm, lane);
  }

  __device__ void copy_weights(Ring<kStages>& ring, int stage, int lane) const {
    using Codecs = CodecsOf<kHot>;
    uint8_t* target = ring.stages[stage] + kStreamInputBytes;
    if constexpr (kCopiesInBulk<kStages>) {
      if (!elect_one()) return;
      ring.filled[stage].arrive_expecting(step_bytes_);
      copy_bulk_streaming(target, weights_, step_bytes_, ring.filled[stage]);
    } else {
      const int offset = lane * kChunkBytes;
#pragma unroll
      for (int i = 0; i < Codecs::kMaxStepBytes; i += kCopyBytes) {
        if (i + kCopyBytes <= Codecs::kMinStepBytes) copy_async(target + offset + i, weights_ + i);
        else copy_async_if(offset + i < step_bytes_, target + offset + i, weights_ + i);
      }
    }
  }

  __device__ void prefetch_weights(int lane) const {
#pragma unroll
    for (int i = 0; i < CodecsOf<kHot>::kMaxStepBytes; i += kWarp * kLineBytes) {
      if (i + lane * kLineBytes < step_bytes_) prefetch_line(weights_ + i + lane * (kLineBytes - kChunkBytes));
    }
  }

  __device__ void copy_inputs(const Gemm& gemm, uint8_t* stage, int lane) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      uint8_t* target = stage + turn * kCopyBytes + lane * kChunkBytes;
      const uint8_t* source = inputs_ + uint64_t(chunks_[turn]) * kChunkBytes;
      copy_async_if(chunks_[turn] != kNoRow, target, source);
      if constexpr (CodecsOf<kHot>::kMostWeightsAWord == 2)
        copy_async_if(in_pairs_ && chunks_[turn] != kNoRow, target + kSecondPlane, source + gemm.plane_bytes);
    }
  }

  __device__ bool done() const { return left_ == 0; }

  __device__ void advance(const Gemm& gemm, int lane) {
    weights_ += step_bytes_, inputs_ += input_step_bytes_;
    if (--left_ == 0) enter_segment(gemm, lane);
  }

 private:
  static constexpr uint32_t kNoRow = ~0u;

  __device__ void enter_segment(const Gemm& gemm, int lane) {
    if (next_ == end_) return;
    const Segment& segment = *next_++;
    weights_ = segment.weights + (kCopiesInBulk<kStages> ? 0 : lane * kChunkBytes), inputs_ = segment.inputs;
    left_ = segment.steps, input_step_bytes_ = segment.input_step_bytes;
    step_bytes_ = CodecsOf<kHot>::kCount == 1 ? CodecsOf<kHot>::kMaxStepBytes : segment.step_bytes;
    in_pairs_ = CodecsOf<kHot>::weights_a_word(segment.codec) == 2;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      // A gathered row is swizzled on its way in.
      const int row = turn * kTurnRows + lane / kRowLanes, chunk = lane % kRowLanes ^ (gemm.input_rows ? row : 0);
      chunks_[turn] = row < segment.rows ? segment.row_chunks[row] + chunk : kNoRow;
    }
  }

  const Segment *next_, *end_;
  const uint8_t *weights_ = nullptr, *inputs_ = nullptr;
  int left_ = 0, step_bytes_ = 0, input_step_bytes_ = 0;
  bool in_pairs_ = false;
  uint32_t chunks_[kTurns] = {};
};

}  // namespace
}  // namespace laguna
