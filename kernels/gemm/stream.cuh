// Both GEMMs for small batches, where the cost is reading and decoding weights. This is stream-K.
//
// A unit is one tile's rows times one block of a matrix. Each class of tiles forms one long run of
// steps, which the thread blocks divide evenly whatever the number of experts:
//
//               thread block 0    | thread block 1  | ...
//     warp 0    unit 0 ------- unit 4 ------- unit 8 ----
//     warp 1    unit 1 ------- unit 5 ------- unit 9 ----      (neighbours read the same inputs)
//
// A warp adds its sums to global memory whenever it leaves a unit. It feeds its own ring of
// shared memory and never waits for another warp.
#pragma once

#include <algorithm>

#include "gemm/stream_steps.cuh"
#include "rotation.cuh"

namespace laguna {
namespace {

constexpr int kWarps = 4;
constexpr int kResidentBlocks = 4;
constexpr int kFewSteps = 8;
constexpr int kCopyBytes = kChunkBytes * kWarp;
constexpr int kReservedBytes = 1 << 10;  // the driver's, for each thread block

// A row of results on its way to a rotation. The padding avoids bank conflicts.
constexpr int kResultRowBytes = 2 * kBlock + 16;

template <bool kHot>
using CodecsOf = std::conditional_t<kHot, HotCodecs, TailCodecs>;

// A stage is one step's inputs and then its weights. A step takes longer than a copy, so two are enough.
constexpr int kStages = 2;
constexpr int kStageBytes =
    ceil_div(std::max(kStreamInputBytes + AllCodecs::kMaxStepBytes, kStreamRows* kResultRowBytes), 128) * 128;

// One run of steps, and a thread block's share of it.
struct Share {
  const Tile* tiles;
  int units, begin, end;
};

// Some consecutive steps of one unit.
struct alignas(16) Segment {
  const uint8_t *weights, *inputs;
  int steps, step_bytes, input_step_bytes, codec;
  int first, slot;
  int16_t rows, part, block, result_block;
  uint32_t row_chunks[kStreamRows];
};

// A warp's shared memory. It looks up several segments at once, which keeps that out of the loop.
// Up to 4.5 bits, two thread blocks fit in 100 KB. Above, one block has enough bytes in flight.
struct alignas(128) Ring {
  static constexpr int kSegments = 8, kSegmentLanes = kWarp / kSegments;

  uint8_t stages[kStages][kStageBytes];
  Segment segments[kSegments];
};

// Lists the warp's segments from its `first_turn`-th unit on, and returns their number.
template <bool kHot>
__device__ __forceinline__ int list_segments(Segment* segments, const Gemm& gemm, const Share& share, int first_turn,
                                             int warp, int lane) {
  const Matrices& sizes = kHot ? gemm.hot : gemm.tail;
  const int turn = first_turn + lane / Ring::kSegmentLanes, start = turn * sizes.steps;
  const unsigned unit = min(turn * kWarps + warp, share.units - 1), matrix = unit / sizes.blocks;
  const int block = unit % sizes.blocks, part_index = matrix % sizes.parts;
  const Tile tile = share.tiles[matrix / sizes.parts];
  const int rows[2] = {lane % Ring::kSegmentLanes, lane % Ring::kSegmentLanes + Ring::kSegmentLanes};
  uint32_t chunks[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    chunks[i] = gemm.input_rows ? gathered_chunk(gemm, tile.first + min(rows[i], tile.rows - 1))
                                : rows[i] * (kStreamRowBytes / kChunkBytes);
  }
  const Part part(gemm, kHot, tile.slot, part_index);
  const int first_step = max(share.begin - start, 0), steps = min(share.end - start, part.steps) - first_step;
  const bool exists = turn * kWarps + warp < share.units && block < part.blocks && steps > 0;
  const uint32_t existing = __ballot_sync(kAllLanes, exists);
  if (exists) {
    Segment& segment = segments[__popc(existing & ((1u << lane) - 1)) / Ring::kSegmentLanes];
    segment.row_chunks[rows[0]] = chunks[0], segment.row_chunks[rows[1]] = chunks[1];
    if (rows[0] == 0) {
      const int input_step_bytes = gemm.input_rows ? kStreamRowBytes : tile.rows * kStreamRowBytes;
      segment.weights = part.block_weights(block) + first_step * part.step_bytes;
      segment.inputs = part.inputs(gemm, tile) + first_step * input_step_bytes;
      segment.steps = steps, segment.step_bytes = part.step_bytes, segment.input_step_bytes = input_step_bytes,
      segment.codec = part.codec;
      segment.first = tile.first, segment.slot = tile.slot, segment.rows = tile.rows;
      segment.part = part_index, segment.block = block,
      segment.result_block = part.result_block + block * part.result_step;
    }
  }
  __syncwarp();
  return __popc(existing) / Ring::kSegmentLanes;
}

// Walks a warp's steps ahead of the arithmetic, copying each into the ring.
template <bool kHot>
struct Loader {
  static constexpr int kRowLanes = kStreamRowBytes / kChunkBytes, kTurnRows = kWarp / kRowLanes;

  const Segment *segment, *end;
  int step = 0;

  __device__ void copy_weights(uint8_t* stage, int lane) const {
    const int bytes = CodecsOf<kHot>::kCount == 1 ? CodecsOf<kHot>::kMaxStepBytes : segment->step_bytes,
              offset = lane * kChunkBytes;
    const uint8_t* source = segment->weights + (step * bytes + offset);
#pragma unroll
    for (int i = 0; i < CodecsOf<kHot>::kMaxStepBytes; i += kCopyBytes) {
      copy_async_if(offset + i < bytes, stage + kStreamInputBytes + offset + i, source + i);
    }
  }

  __device__ void copy_inputs(const Gemm& gemm, uint8_t* stage, int lane) const {
    const uint8_t* source = segment->inputs + step * segment->input_step_bytes;
#pragma unroll
    for (int first = 0; first < kStreamRows; first += kTurnRows) {
      // A gathered row is swizzled on its way in.
      const unsigned row = first + lane / kRowLanes,
                     chunk = segment->row_chunks[row] + (lane % kRowLanes ^ (gemm.input_rows ? row : 0));
      copy_async_if(row < segment->rows, stage + first * kStreamRowBytes + lane * kChunkBytes,
                    source + uint64_t(chunk) * kChunkBytes);
    }
  }

  __device__ bool done() const { return segment == end; }

  __device__ void advance() {
    if (++step == segment->steps) step = 0, ++segment;
  }
};

// Adds one of a lane's two rows to a block of floats.
__device__ __forceinline__ void add_row(float* block, const BlockSums& sums, int half, float factor, int lane) {
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip)
    add_to_global(block + strip * kStrip + lane / 4 * 4, lane_results(sums, strip, half) * factor);
}

// An epilogue is built as a warp enters a unit, so that its loads are done when the warp leaves.
template <bool kHot>
class AddToProjection {
 public:
  __device__ AddToProjection(const Call&, const Segment&, int) {}

  __device__ void finish(const Call&, const Gemm& gemm, const Segment& segment, const BlockSums& sums, uint8_t*,
                         int lane) const {
    float* results =
        static_cast<float*>(gemm.results) + int64_t(segment.first) * gemm.result_stride + segment.result_block * kBlock;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row(lane, half);
      if (row < segment.rows) add_row(results + row * gemm.result_stride, sums, half, gemm.headroom, lane);
    }
  }
};

// Few rows make a rotation cheap, so each segment does its own and no kernel has to follow.
template <bool kHot>
class AddToOutput {
 public:
  __device__ AddToOutput(const Call& call, const Segment& segment, int lane) {
    // Lane r keeps what row r needs.
    const int position = segment.first + min(lane, segment.rows - 1);
    route_ = call.plan.sorted[position].route;
    factor_ = call.output_factors[position * call.most_slices() + segment.part];
    if constexpr (!kHot) {
      const int64_t vector = call.scales.output_vectors[segment.slot * call.tail.slices + segment.part];
      svh_ = load<uint2>(call.scales.down_out + vector * call.hidden + segment.block * kBlock + 4 * lane);
    }
  }

  __device__ void finish(const Call& call, const Gemm& gemm, const Segment& segment, const BlockSums& sums,
                         uint8_t* free_stage, int lane) const {
    const int output = route_ / call.routes_per_output;
    const auto target = [&](int row) {
      return call.out + int64_t(__shfl_sync(kAllLanes, output, row)) * call.hidden + segment.block * kBlock;
    };
    const auto factor = [&](int row) { return __shfl_sync(kAllLanes, factor_, row); };
    if constexpr (kHot) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = lane_row(lane, half);
        float* block = target(row);
        const float row_factor = factor(row) * gemm.headroom;
        if (row < segment.rows) add_row(block, sums, half, row_factor, lane);
      }
    } else {
      // A rotation needs a row spread over the warp.
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        const int strip = i % kStrips, half = i / kStrips;
        store(free_stage + lane_row(lane, half) * kResultRowBytes + 2 * (strip * kStrip + lane / 4 * 4),
              to_halves(lane_results(sums, strip, half) * gemm.headroom));
      }
      __syncwarp();
      const Rotation<true> rotate(lane);
      const float4 svh = from_halves(svh_) * kRotationPairGain;
#pragma unroll 2
      for (int row = 0; row < segment.rows; ++row) {
        const float4 rotated = rotate(load<uint2>(free_stage + row * kResultRowBytes + 8 * lane));
        add_to_global(target(row) + 4 * lane, rotated * svh * factor(row));
      }
      __syncwarp();
    }
  }

 private:
  float factor_;
  int route_;
  uint2 svh_;
};

template <bool kHot, template <bool> class Epilogue>
__device__ __forceinline__ void run_segments(const Call& call, const Gemm& gemm, Ring& ring, int count, int lane) {
  // Weights do not depend on the previous kernel, so they start first.
  Loader<kHot> loader{ring.segments, ring.segments + count}, early = loader;
#pragma unroll 1
  for (int i = 0; i < kStages && !early.done(); ++i, early.advance()) early.copy_weights(ring.stages[i], lane);
  pdl_wait();
#pragma unroll 1
  for (int i = 0; i < kStages; ++i) {
    if (!loader.done()) loader.copy_inputs(gemm, ring.stages[i], lane), loader.advance();
    commit_copies();
  }

  int stage = 0;
  const auto refill = [&](bool now) LAGUNA_INLINED {
    if (!now) return;
    if (!loader.done()) {
      loader.copy_weights(ring.stages[stage], lane);
      loader.copy_inputs(gemm, ring.stages[stage], lane);
      loader.advance();
    }
    commit_copies();
    stage = (stage + 1) % kStages;
  };
#pragma unroll 1
  for (const Segment* segment = ring.segments; segment != loader.end; ++segment) {
    const Epilogue<kHot> epilogue(call, *segment, lane);
    BlockSums sums;
    with_multiplier<CodecsOf<kHot>>(
        segment->codec, segment->rows, sums, lane, [&](auto& multiplier, auto entry) LAGUNA_INLINED {
#pragma unroll 1
          for (int left = segment->steps; left > 0; --left) {
            await_copies<kStages - 1>();
            __syncwarp();
            multiplier.template add_step<typename decltype(entry)::Codec>(ring.stages[stage], lane);
            __syncwarp();
            refill(left > 1);
          }
        });
    epilogue.finish(call, gemm, *segment, sums, ring.stages[stage], lane);
    refill(true);
  }
  __syncwarp();
}

template <bool kHot, template <bool> class Epilogue>
__device__ __forceinline__ void run_share(const Call& call, const Gemm& gemm, const Share& share) {
  const int lane = threadIdx.x % kWarp, warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const int steps = (kHot ? gemm.hot : gemm.tail).steps;
  Ring& ring = reinterpret_cast<Ring*>(shared_memory())[warp];
#pragma unroll 1
  for (int turn = unsigned(share.begin) / steps; turn * steps < share.end; turn += Ring::kSegments) {
    run_segments<kHot, Epilogue>(call, gemm, ring, list_segments<kHot>(ring.segments, gemm, share, turn, warp, lane),
                                 lane);
  }
}

// The tables are read right after the plan, and the last call's weights have pushed them out of L2.
__device__ __forceinline__ void prefetch_tables(const Tier& tier) {
  const int slice = (blockIdx.x * blockDim.x + threadIdx.x) * 4;
  if (slice >= tier.slot_count * tier.slices) return;
  prefetch_line(tier.spans + slice), prefetch_line(tier.offsets + slice * kProjections),
      prefetch_line(tier.codecs + slice * kProjections);
}

template <template <bool> class Epilogue>
__global__ void __launch_bounds__(kWarps* kWarp, kResidentBlocks)
    stream_kernel(const __grid_constant__ Call call, const __grid_constant__ Gemm gemm) {
  if (!gemm.plan_is_ready) prefetch_tables(call.hot), prefetch_tables(call.tail);
  await_plan(gemm);
  // Lane r looks after run r.
  const int run = min(threadIdx.x % kWarp, kTileClasses - 1), first_tile = call.plan.class_starts[run];
  const Matrices& sizes = run == kHotTiles ? gemm.hot : gemm.tail;
  const int units = (call.plan.class_starts[run + 1] - first_tile) * sizes.parts * sizes.blocks;
  const int steps = ceil_div(units, kWarps) * sizes.steps;
  int before = 0, total = 0;
#pragma unroll
  for (int other = 0; other < kTileClasses; ++other) {
    const int length = __shfl_sync(kAllLanes, steps, other);
    before += other < run ? length : 0, total += length;
  }
  // With too little work to fill a ring twice, nearly every thread block keeps to one run.
  const bool few = total < kFewSteps * gridDim.x;
  // length * block / blocks, without a 64-bit division
  const auto cut = [length = unsigned(few ? total : steps)](unsigned block) {
    return int(length / gridDim.x * block + length % gridDim.x * block / gridDim.x);
  };
  // Each run rounds up for other thread blocks.
  const unsigned place = few ? blockIdx.x : (blockIdx.x + run * (gridDim.x / kTileClasses)) % gridDim.x;
  const int begin = max(cut(place) - (few ? before : 0), 0), end = min(cut(place + 1) - (few ? before : 0), steps);

  // The hot tier is bound by memory and the tail by instructions, so they should run side by side.
  const int first_run = (blockIdx.x / call.card.multiprocessors + blockIdx.x) % 2 * kHotTiles;
#pragma unroll 1
  for (int turn = 0; turn < kTileClasses; ++turn) {
    const int source = (first_run + turn) % kTileClasses;
    const auto of_run = [&](int value) { return __shfl_sync(kAllLanes, value, source); };
    const Share share{call.plan.tiles + of_run(first_tile), of_run(units), of_run(begin), of_run(end)};
    if (share.begin >= share.end) continue;
    if (source == kHotTiles) {
      if constexpr (HotCodecs::kCount > 0) run_share<true, Epilogue>(call, gemm, share);
    } else {
      if constexpr (TailCodecs::kCount > 0) run_share<false, Epilogue>(call, gemm, share);
    }
  }
  pdl_wait();
}

template <template <bool> class Epilogue>
void launch_stream(const Call& call, const Gemm& gemm, cudaStream_t stream) {
  constexpr int kBytes = kWarps * sizeof(Ring);
  const int resident = min(resident_blocks(stream_kernel<Epilogue>, kWarps * kWarp, kBytes),
                           call.card.shared_bytes / (kBytes + kReservedBytes));
  launch(stream_kernel<Epilogue>, {dim3(call.card.multiprocessors * resident), kWarps * kWarp, kBytes}, stream, call,
         gemm);
}

}  // namespace
}  // namespace laguna
