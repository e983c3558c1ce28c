// Both GEMMs for small batches, where the cost is reading and decoding weights. This is stream-K.
//
// A unit is one tile's rows times one block of a matrix. Each tier's tiles form one long run of
// steps, which the thread blocks divide between them whatever the number of experts:
//
//               thread block 0    | thread block 1  | ...
//     warp 0    unit 0 ------- unit 4 ------- unit 8 ----
//     warp 1    unit 1 ------- unit 5 ------- unit 9 ----      (neighbours read the same inputs)
//
// A warp adds its sums to global memory whenever it leaves a unit. It feeds its own ring of
// shared memory and never waits for another warp.
#pragma once

#include <algorithm>

#include "gemm/stream_segments.cuh"
#include "gemm/stream_shares.cuh"
#include "occupancy.cuh"
#include "rotation.cuh"
#include "routing/few_routes.cuh"

namespace laguna {
namespace {

// The most thread blocks whose registers do not spill. Four also need a large card's shared memory.
constexpr int resident_for(int stages) {
  return LAGUNA_ARCH == 90 && stages > 1 ? 4 : LAGUNA_ARCH > 80 && LAGUNA_ARCH < 90 ? 2 : 3;
}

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
  static constexpr bool kUsesStage = false;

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
  static constexpr bool kUsesStage = !kHot;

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
    if (const float* biases = (kHot ? call.hot : call.tail).down_biases; biases && segment.adds_bias) {
      const float4 bias =
          load<float4>(biases + int64_t(segment.slot) * call.hidden + segment.block * kBlock + 4 * lane);
      const float weight = call.output_weight(call.router_weights[route_]);
#pragma unroll 1
      for (int row = 0; row < segment.rows; ++row)
        add_to_global(target(row) + 4 * lane, bias * __shfl_sync(kAllLanes, weight, row));
    }
  }

 private:
  float factor_;
  int route_;
  uint2 svh_;
};

// `done` counts the steps that have passed through the ring.
template <bool kHot, template <bool> class Epilogue, int kStages>
__device__ __forceinline__ void run_segments(const Call& call, const Gemm& gemm, Ring<kStages>& ring, unsigned& done,
                                             int count, int lane) {
  const auto stage = [&](unsigned ahead = 0) LAGUNA_INLINED { return (done + ahead) % kStages; };
  // Weights do not depend on the previous kernel, so they start first.
  Loader<kHot, kStages> loader(gemm, ring.segments, count, lane), early = loader;
#pragma unroll 1
  for (int i = 0; i < kStages && !early.done(); ++i, early.advance(gemm, lane))
    early.copy_weights(ring, stage(i), lane);
  pdl_wait();
  pdl_release();
#pragma unroll 1
  for (int i = 0; i < kStages; ++i) {
    if (!loader.done()) loader.copy_inputs(gemm, ring.stages[stage(i)], lane), loader.advance(gemm, lane);
    commit_copies();
  }

  const auto refill = [&](bool now) LAGUNA_INLINED {
    if (!now) return;
    if (!loader.done()) {
      loader.copy_weights(ring, stage(), lane);
      loader.copy_inputs(gemm, ring.stages[stage()], lane);
      loader.advance(gemm, lane);
      if (kStages == 1 && !loader.done()) loader.prefetch_weights(lane);
    }
    commit_copies();
    ++done;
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
            if constexpr (kCopiesInBulk<kStages>) ring.filled[stage()].await(done / kStages % 2);
            __syncwarp();
            multiplier.template add_step<typename decltype(entry)::Codec>(ring.stages[stage()], lane);
            __syncwarp();
            refill(left > 1);
          }
        });
    epilogue.finish(call, gemm, *segment, sums, ring.stages[stage()], lane);
    if constexpr (kCopiesInBulk<kStages> && Epilogue<kHot>::kUsesStage) fence_bulk_copies(), __syncwarp();
    refill(true);
  }
  __syncwarp();
}

template <bool kHot, template <bool> class Epilogue, int kStages>
__device__ __forceinline__ void run_share(const Call& call, const Gemm& gemm, const Share& share, unsigned& done) {
  const int lane = threadIdx.x % kWarp, warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const int steps = (kHot ? gemm.hot : gemm.tail).steps;
  auto& ring = reinterpret_cast<Ring<kStages>*>(shared_memory())[warp];
#pragma unroll 1
  for (int turn = unsigned(share.begin) / steps; turn * steps < share.end; turn += kSegments) {
    const int count = list_segments<kHot>(ring.segments, gemm, share, turn, warp, lane);
    run_segments<kHot, Epilogue>(call, gemm, ring, done, count, lane);
  }
}

__device__ __forceinline__ Plan plan_in_shared_memory(const Call& call) {
  __shared__ uint4 keys[kFewRoutes / 4];
  __shared__ Tile tiles[kFewRoutes];
  __shared__ int input_rows[kFewRoutes], class_starts[kTileClasses + 1];
  Plan plan{};
  plan.class_starts = class_starts, plan.tiles = tiles, plan.input_rows = input_rows;
  plan_few_routes(call, plan, keys);
  __syncthreads();
  return plan;
}

template <template <bool> class Epilogue, int kStages, bool kPlans>
__global__ void __launch_bounds__(kWarps* kWarp, resident_for(kStages))
    stream_kernel(const __grid_constant__ Call call, const __grid_constant__ Gemm gemm, Waves waves) {
  const int lane = threadIdx.x % kWarp;
  if constexpr (kCopiesInBulk<kStages>) {
    auto& ring = reinterpret_cast<Ring<kStages>*>(shared_memory())[threadIdx.x / kWarp];
    if (lane < kStages) ring.filled[lane].initialise(1);
    __syncwarp();
  }
  Plan own_plan;
  if constexpr (kPlans) own_plan = plan_in_shared_memory(call);
  else await_plan(gemm);
  const Plan& plan = kPlans ? own_plan : call.plan;
  const Shares shares(call, gemm, plan, waves, lane);

  // The hot tier is bound by memory and the tail by instructions, so they should run side by side.
  const int first_class = (blockIdx.x / call.card.multiprocessors + blockIdx.x) % 2 * kHotTiles;
  unsigned done = 0;
#pragma unroll 1
  for (int turn = 0; turn < kTileClasses; ++turn) {
    const int source = (first_class + turn) % kTileClasses;
    const Share share = shares.of(source, plan);
    if (share.begin >= share.end) continue;
    if (source == kHotTiles) {
      if constexpr (HotCodecs::kCount > 0) run_share<true, Epilogue, kStages>(call, gemm, share, done);
    } else {
      if constexpr (TailCodecs::kCount > 0) run_share<false, Epilogue, kStages>(call, gemm, share, done);
    }
  }
  pdl_wait();
}

template <template <bool> class Epilogue, int kStages, bool kPlans = false>
void launch_stream(const Call& call, const Gemm& gemm, cudaStream_t stream) {
  const int bytes = shared_request(call.card, kWarps * sizeof(Ring<kStages>), resident_for(1));
  const int resident = resident_blocks(stream_kernel<Epilogue, kStages, kPlans>, kWarps * kWarp, bytes);
  const Waves waves = waves_for(call, gemm, call.card.multiprocessors * resident);
  const Grid grid{dim3(waves.count * waves.blocks), kWarps * kWarp, bytes};
  launch(stream_kernel<Epilogue, kStages, kPlans>, grid, stream, call, gemm, waves);
}

}  // namespace
}  // namespace laguna
