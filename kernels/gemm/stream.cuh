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
#include "routing/few_routes.cuh"

namespace laguna {
namespace {

#ifndef WARPS
#define WARPS 4
#endif
constexpr int kWarps = WARPS;
#ifndef TEAMS
#define TEAMS 1
#endif
#ifndef AFF
#define AFF 1
#endif
constexpr int kTeams = TEAMS, kResidentBlocks = 16 / kWarps / kTeams;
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

#ifdef TRACE
#define STAMP(i) if (threadIdx.x % 128 == 0) { uint64_t t; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t)); ((uint64_t*)call.plan.counts)[(30 << 20) + gemm.is_down * 8192 + (blockIdx.x * blockDim.x / 128 + threadIdx.x / 128) * 8 + (i)] = t; }
#else
#define STAMP(i)
#endif
// One run of steps, and a thread block's share of it.
struct Share {
  const Tile* tiles;
  const int* input_rows;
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
    chunks[i] = gemm.input_rows ? gathered_chunk(gemm, share.input_rows, tile.first + min(rows[i], tile.rows - 1))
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
class Loader {
  static constexpr int kRowLanes = kStreamRowBytes / kChunkBytes, kTurnRows = kWarp / kRowLanes;
  static constexpr int kTurns = kStreamRows / kTurnRows;

 public:
  __device__ Loader(const Gemm& gemm, const Segment* first, int count, int lane) : next_(first), end_(first + count) {
    enter_segment(gemm, lane);
  }

  __device__ void copy_weights(uint8_t* stage, int lane) const {
    using Codecs = CodecsOf<kHot>;
    const int offset = lane * kChunkBytes;
#pragma unroll
    for (int i = 0; i < Codecs::kMaxStepBytes; i += kCopyBytes) {
      uint8_t* target = stage + kStreamInputBytes + offset + i;
      if (i + kCopyBytes <= Codecs::kMinStepBytes) copy_async(target, weights_ + i);
      else copy_async_if(offset + i < step_bytes_, target, weights_ + i);
    }
  }

  __device__ void copy_inputs(uint8_t* stage, int lane) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      copy_async_if(chunks_[turn] != kNoRow, stage + turn * kCopyBytes + lane * kChunkBytes,
                    inputs_ + uint64_t(chunks_[turn]) * kChunkBytes);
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
    weights_ = segment.weights + lane * kChunkBytes, inputs_ = segment.inputs;
    left_ = segment.steps, input_step_bytes_ = segment.input_step_bytes;
    step_bytes_ = CodecsOf<kHot>::kCount == 1 ? CodecsOf<kHot>::kMaxStepBytes : segment.step_bytes;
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
  uint32_t chunks_[kTurns] = {};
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
  Loader<kHot> loader(gemm, ring.segments, count, lane), early = loader;
#pragma unroll 1
  for (int i = 0; i < kStages && !early.done(); ++i, early.advance(gemm, lane)) early.copy_weights(ring.stages[i], lane);
  STAMP(2)
  pdl_wait();
  pdl_release();
  STAMP(3)
#pragma unroll 1
  for (int i = 0; i < kStages; ++i) {
    if (!loader.done()) loader.copy_inputs(ring.stages[i], lane), loader.advance(gemm, lane);
    commit_copies();
  }

  int stage = 0;
  const auto refill = [&](bool now) LAGUNA_INLINED {
    if (!now) return;
    if (!loader.done()) {
      loader.copy_weights(ring.stages[stage], lane);
      loader.copy_inputs(ring.stages[stage], lane);
      loader.advance(gemm, lane);
    }
    commit_copies();
    stage = (stage + 1u) % kStages;
  };
#pragma unroll 1
  for (const Segment* segment = ring.segments; segment != ring.segments + count; ++segment) {
    const Epilogue<kHot> epilogue(call, *segment, lane);
    BlockSums sums;
    with_multiplier<CodecsOf<kHot>>(
        segment->codec, segment->rows, sums, lane, [&](auto& multiplier, auto entry) LAGUNA_INLINED {
#pragma unroll 1
          for (int left = segment->steps; left > 0; --left) {
            await_copies<kStages - 1>();
            __syncwarp();
            if (segment == ring.segments && left == segment->steps) { STAMP(4) }
            multiplier.template add_step<typename decltype(entry)::Codec>(ring.stages[stage], lane);
            __syncwarp();
            if (segment == ring.segments && left == segment->steps) { STAMP(5) }
            refill(left > 1);
          }
        });
    STAMP(6)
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
    run_segments<kHot, Epilogue>(call, gemm, ring, list_segments<kHot>(ring.segments, gemm, share, turn, warp % kWarps, lane),
                                 lane);
  }
}

struct OwnPlan {
  uint4 keys[kFewRoutes / 4];
  Tile tiles[kFewRoutes];
  int input_rows[kFewRoutes], class_starts[kTileClasses + 1];
};

template <template <bool> class Epilogue>
__global__ void __launch_bounds__(kTeams* kWarps* kWarp, kResidentBlocks)
    stream_kernel(const __grid_constant__ Call call, const __grid_constant__ Gemm gemm) {
  STAMP(0)
#if TICKET
  __shared__ int2 seat;
  const int neighbours = gridDim.x / call.card.multiprocessors;
  if (threadIdx.x == blockDim.x - 1) {
    int* taken = call.plan.counts + Plan::kMaxPlanners * call.runs() - 2 * 160 + gemm.is_down * 160;
    int sm, rank; asm("mov.u32 %0, %%smid;" : "=r"(sm));
    while ((rank = atomicAdd(&taken[sm % call.card.multiprocessors], 1)) >= neighbours) ++sm;
    seat = {sm % call.card.multiprocessors, rank};
  }
#endif
  Plan plan = call.plan;
  if (std::is_same_v<Epilogue<true>, AddToProjection<true>> && call.has_few_routes()) {
    __shared__ OwnPlan own;
    plan = {};
    plan.class_starts = own.class_starts, plan.tiles = own.tiles, plan.input_rows = own.input_rows;
    plan_few_routes(call, plan, own.keys);
    __syncthreads();
  } else {
    await_plan(gemm);
  }
  STAMP(1)
  // Lane r looks after run r.
  const int run = min(threadIdx.x % kWarp, kTileClasses - 1), first_tile = plan.class_starts[run];
  const Matrices& sizes = run == kHotTiles ? gemm.hot : gemm.tail;
  const int units = (plan.class_starts[run + 1] - first_tile) * sizes.parts * sizes.blocks;
  const int steps = ceil_div(units, kWarps) * sizes.steps;
  int before = 0, total = 0;
#pragma unroll
  for (int other = 0; other < kTileClasses; ++other) {
    const int length = __shfl_sync(kAllLanes, steps, other);
    before += other < run ? length : 0, total += length;
  }
  // With too little work to fill a ring twice, nearly every thread block keeps to one run.
  const bool few = total < kFewSteps * gridDim.x;
  constexpr int kBits = 20;
  const uint32_t skew = call.massive_share * 256;
  const auto bent = [&](uint32_t index, uint32_t count) {
    const uint32_t x = (index << kBits) / count;
    return x + uint32_t(uint64_t(x) * ((1 << kBits) - x) >> kBits) * skew / 256;
  };
#if TICKET
  __syncthreads();
  const auto fraction = [&](int more) { return ((uint32_t(seat.x) << kBits) + bent(seat.y + more, neighbours)) / call.card.multiprocessors; };
  const int first_run = seat.y % 2 * kHotTiles;
#else
  const auto fraction = [&](int more) { return bent(blockIdx.x + more, gridDim.x); };
  // The hot tier is bound by memory and the tail by instructions, so they should run side by side.
  const int first_run = (blockIdx.x / call.card.multiprocessors + blockIdx.x) % 2 * kHotTiles;
#endif
  // Each run rounds up for other thread blocks.
  const auto cut = [&](int more) {
    const uint32_t dither = few ? 0 : run * ((1 << kBits) / kTileClasses);
    return int(uint64_t(few ? total : steps) * fraction(more) + dither >> kBits) - (few ? before : 0);
  };
  const int begin = max(cut(0), 0), end = min(cut(1), steps);

#pragma unroll 1
  for (int turn = 0; turn < kTileClasses; ++turn) {
    const int source = (first_run + turn) % kTileClasses;
    const auto of_run = [&](int value) { return __shfl_sync(kAllLanes, value, source); };
    const Share share{plan.tiles + of_run(first_tile), plan.input_rows, of_run(units), of_run(begin), of_run(end)};
    if (share.begin >= share.end) continue;
    if (source == kHotTiles) {
      if constexpr (HotCodecs::kCount > 0) run_share<true, Epilogue>(call, gemm, share);
    } else {
      if constexpr (TailCodecs::kCount > 0) run_share<false, Epilogue>(call, gemm, share);
    }
  }
  pdl_wait();
  STAMP(7)
}

template <template <bool> class Epilogue>
void launch_stream(const Call& call, const Gemm& gemm, cudaStream_t stream) {
  constexpr int kBytes = kTeams * kWarps * sizeof(Ring);
  const int resident = min(resident_blocks(stream_kernel<Epilogue>, kTeams * kWarps * kWarp, kBytes),
                           call.card.shared_bytes / int(kBytes + sizeof(OwnPlan) + kReservedBytes));
  launch(stream_kernel<Epilogue>, {dim3(call.card.multiprocessors * resident), kTeams * kWarps * kWarp, kBytes}, stream, call,
         gemm);
}

}  // namespace
}  // namespace laguna
