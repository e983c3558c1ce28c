// Both products for small batches, where the cost is reading and decoding weights.
//
// A unit is one tile's rows times one block of a matrix. Each tier's units form one long run of
// steps, which the thread blocks divide evenly whatever the number of experts:
//
//               thread block 0    | thread block 1  | ...
//     warp 0    unit 0 ------- unit 4 ------- unit 8 ----
//     warp 1    unit 1 ------- unit 5 ------- unit 9 ----      (neighbours read the same inputs)
//
// A warp adds its sums to global memory whenever it leaves a unit. It feeds its own ring of
// shared memory and never waits for another warp.
#include <algorithm>

#include "operands.cuh"
#include "rotation.cuh"

namespace laguna {
namespace {

constexpr int kWarps = 4;
constexpr int kFewSteps = 8;
constexpr int kCopyBytes = 16 * kWarp;

// A row of results on its way to a rotation. The padding avoids bank conflicts.
constexpr int kResultRowBytes = 2 * kBlock + 16;

template <class Codec, int kGroups>
struct Ring {
  static constexpr int kStages = Codec::kHot ? 2 : 3;
  static constexpr int kRows = kGroups * kGroupRows;
  static constexpr int kStageBytes = std::max(Codec::kStepBytes + kRows * kStepRowBytes, kRows * kResultRowBytes);
  static constexpr int kBytes = kStages * kStageBytes;
};

template <int kGroups>
constexpr int kRingBytes = std::max(Ring<HotCodec, kGroups>::kBytes, Ring<TailCodec, kGroups>::kBytes);

struct Unit {
  Tile tile;
  int part, block;
};

// One tier's run of steps, and a thread block's share of it.
struct Share {
  const Tile* tiles;
  int units, begin, end;

  __device__ Unit unit(const Matrices& matrices, int index) const {
    const int matrix = index / matrices.blocks;
    return {tiles[matrix / matrices.parts], matrix % matrices.parts, index % matrices.blocks};
  }
};

// Walks a warp's steps ahead of the arithmetic, copying each into the ring.
template <class Codec, int kGroups>
class Loader {
 public:
  __device__ Loader(const Product& product, const Matrices& matrices, const Share& share, int unit, int step, int count)
      : product_(product), matrices_(matrices), share_(share), unit_(unit), left_(count) {
    seek(step);
  }

  __device__ void copy_weights(uint8_t* stage) const {
    if (left_ <= 0) return;
#pragma unroll
    for (int i = 0; i < Codec::kStepBytes; i += kCopyBytes) copy_async(stage + offset() + i, weights_ + i);
  }

  __device__ void copy_inputs(uint8_t* stage) const {
#pragma unroll
    for (int i = 0; i < kGroups * kGroupRows * kStepRowBytes; i += kCopyBytes) {
      if (left_ > 0 && offset() + i < input_bytes_) copy_async(stage + Codec::kStepBytes + offset() + i, inputs_ + i);
    }
  }

  __device__ void advance() {
    weights_ += Codec::kStepBytes;
    inputs_ += input_bytes_;
    if (--left_ > 0 && --left_in_unit_ == 0) {
      unit_ += kWarps;
      seek(0);
    }
  }

 private:
  __device__ static int offset() { return threadIdx.x % kWarp * 16; }

  __device__ void seek(int step) {
    const Unit unit = share_.unit(matrices_, unit_);
    input_bytes_ = unit.tile.rows * kStepRowBytes;
    weights_ = block_weights(matrices_, Codec::kStepBytes, unit.tile, unit.part, unit.block) + step * Codec::kStepBytes + offset();
    inputs_ = part_inputs(product_, matrices_, unit.tile, unit.part) + step * input_bytes_ + offset();
    left_in_unit_ = matrices_.steps - step;
  }

  const Product& product_;
  const Matrices& matrices_;
  const Share& share_;
  const uint8_t *weights_, *inputs_;
  int input_bytes_, unit_, left_, left_in_unit_;
};

template <int kGroups>
using BlockSums = StripSums<kGroups>[kStrips];

// B operands of two substeps for a group of rows, from one step of staged inputs in shared memory.
__device__ __forceinline__ void load_inputs(uint32_t (&b)[4], const uint8_t* step, int group, int half, int lane) {
  load_matrices(b, step + group * kGroupRows * kStepRowBytes + staged_offset(0, lane % 8, half * 32 + lane / 8 * 8));
}

template <class Codec, int kGroups>
__device__ __forceinline__ void multiply_strip(StripSums<kGroups>& sums, const Codec& codec,
                                               const uint32_t (&inputs)[kGroups][2][4]) {
  uint32_t operand[4];
#pragma unroll
  for (int i = 0; i < 2 * kSubsteps; ++i) {
#pragma unroll
    for (int fragment = 0; fragment < 2; ++fragment) {
      if constexpr (!Codec::kHot) {
        codec.decode_addends(operand, fragment, i);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const uint32_t pair = inputs[group][i / 4][i % 4];
          mma(sums[fragment][group], operand, __byte_perm(pair, 0, 0x1010), __byte_perm(pair, 0, 0x3232));
        }
      } else if (i % 2 == 0) {
        codec.decode(operand, fragment, i / 2);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          mma(sums[fragment][group], operand, inputs[group][i / 4][i % 4], inputs[group][i / 4][i % 4 + 1]);
        }
      }
    }
  }
}

template <class Codec, int kGroups>
__device__ __forceinline__ void multiply_step(BlockSums<kGroups>& sums, const uint8_t* stage, int lane) {
  uint32_t inputs[kGroups][2][4];
#pragma unroll
  for (int i = 0; i < 2 * kGroups; ++i) load_inputs(inputs[i / 2][i % 2], stage + Codec::kStepBytes, i / 2, i % 2, lane);
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) multiply_strip(sums[strip], Codec(stage + strip * Codec::kStripBytes, lane), inputs);
}

// Adds one of a lane's rows to a block of floats.
template <int kGroups>
__device__ __forceinline__ void add_row(float* block, const BlockSums<kGroups>& sums, int group, int odd, float factor, int lane) {
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    add_to_global(block + strip * kStrip + lane / 4 * 4, lane_results(sums[strip], group, odd) * factor);
  }
}

// An ending is built as a warp enters a unit, so that its loads are done when the warp leaves.
template <class Codec, int kGroups>
class AddToProjection {
 public:
  __device__ AddToProjection(const Call&, const Product& product, const Matrices& matrices, const Unit& unit, int)
      : product_(product),
        results_(block_results<float>(product, matrices, unit.tile, unit.part, unit.block)),
        rows_(unit.tile.rows) {}

  __device__ void finish(const BlockSums<kGroups>& sums, uint8_t*, int lane) const {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int row = lane_row(lane, i / 2, i % 2);
      if (row < rows_) add_row(results_ + row * product_.result_stride, sums, i / 2, i % 2, product_.headroom, lane);
    }
  }

 private:
  const Product& product_;
  float* results_;
  int rows_;
};

template <class Codec, int kGroups>
class AddToOutput {
 public:
  __device__ AddToOutput(const Call& call, const Product& product, const Matrices& matrices, const Unit& unit, int lane)
      : call_(call), headroom_(product.headroom), channel_(unit.block * kBlock), rows_(unit.tile.rows) {
    // Lane r keeps what row r needs.
    const int position = unit.tile.first + min(lane, rows_ - 1);
    route_ = call.plan.seats[position].route;
    factor_ = call.output_factors[position];
    const Tier& tier = Codec::kHot ? call.hot : call.tail;
    multiplier_ = tier.multipliers[(3 * unit.tile.slot + 2) * matrices.parts + unit.part];
    if constexpr (!Codec::kHot) {
      const int64_t matrix = unit.tile.slot * matrices.parts + unit.part;
      svh_ = load<uint2>(call.scales.down_out + matrix * call.hidden + channel_ + 4 * lane);
    }
  }

  __device__ void finish(const BlockSums<kGroups>& sums, uint8_t* free_stage, int lane) const {
    const int output = route_ / call_.routes_per_output;
    const auto target = [&](int row) { return call_.out + int64_t(__shfl_sync(kAllLanes, output, row)) * call_.hidden + channel_; };
    const auto factor = [&](int row) { return __shfl_sync(kAllLanes, factor_ * multiplier_, row); };
    if constexpr (Codec::kHot) {
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        const int row = lane_row(lane, i / 2, i % 2);
        float* block = target(row);
        const float row_factor = factor(row) * headroom_;
        if (row < rows_) add_row(block, sums, i / 2, i % 2, row_factor, lane);
      }
    } else {
      // A rotation needs a row spread over the warp.
#pragma unroll
      for (int i = 0; i < 2 * kGroups * kStrips; ++i) {
        const int strip = i % kStrips, odd = i / kStrips % 2, group = i / kStrips / 2;
        store(free_stage + lane_row(lane, group, odd) * kResultRowBytes + 2 * (strip * kStrip + lane / 4 * 4),
              to_halves(lane_results(sums[strip], group, odd) * headroom_));
      }
      __syncwarp();
      const Rotation<true> rotate(lane);
      const float4 svh = from_halves(svh_) * kRotationPairGain;
#pragma unroll 2
      for (int row = 0; row < rows_; ++row) {
        const float4 rotated = rotate(load<uint2>(free_stage + row * kResultRowBytes + 8 * lane));
        add_to_global(target(row) + 4 * lane, rotated * svh * factor(row));
      }
      __syncwarp();
    }
  }

 private:
  const Call& call_;
  float headroom_, factor_, multiplier_;
  int channel_, rows_, route_;
  uint2 svh_;
};

template <class Codec, int kGroups, template <class, int> class Ending>
__device__ __forceinline__ void run_share(const Call& call, const Product& product, const Share& share) {
  using Stages = Ring<Codec, kGroups>;
  const Matrices& matrices = Codec::kHot ? product.hot : product.tail;
  const int lane = threadIdx.x % kWarp, warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  int left = min(share.end, ceil_div(share.units - warp, kWarps) * matrices.steps) - share.begin;
  if (left <= 0) return;
  int unit = share.begin / matrices.steps * kWarps + warp, step = share.begin % matrices.steps;
  uint8_t* const ring = shared_memory() + warp * kRingBytes<kGroups>;

  // Weights do not depend on the previous kernel, so they start first.
  Loader<Codec, kGroups> loader(product, matrices, share, unit, step, left), early = loader;
#pragma unroll 1
  for (int i = 0; i < Stages::kStages; ++i, early.advance()) early.copy_weights(ring + i * Stages::kStageBytes);
  await_predecessor();
#pragma unroll 1
  for (int i = 0; i < Stages::kStages; ++i, loader.advance()) {
    loader.copy_inputs(ring + i * Stages::kStageBytes);
    commit_copies();
  }

  for (int offset = 0; left > 0; unit += kWarps, step = 0) {
    const Ending<Codec, kGroups> ending(call, product, matrices, share.unit(matrices, unit), lane);
    BlockSums<kGroups> sums = {};
    int steps = min(left, matrices.steps - step);
    left -= steps;
#pragma unroll 1
    while (steps > 0) {
      uint8_t* stage = ring + offset;
      await_copies<Stages::kStages - 1>();
      __syncwarp();
      multiply_step<Codec>(sums, stage, lane);
      __syncwarp();
      if (--steps == 0) ending.finish(sums, stage, lane);
      loader.copy_weights(stage);
      loader.copy_inputs(stage);
      commit_copies();
      loader.advance();
      offset = offset + Stages::kStageBytes == Stages::kBytes ? 0 : offset + Stages::kStageBytes;
    }
  }
}

template <int kGroups, template <class, int> class Ending>
__global__ void __launch_bounds__(kWarps* kWarp, kGroups == 1 ? 4 : 3)
    stream_kernel(const __grid_constant__ Call call, const __grid_constant__ Product product) {
  release_successor();
  const int tail_tiles = *call.plan.tail_tiles, hot_tiles = call.plan.marks[1].tile - tail_tiles;
  Share tail{call.plan.tiles, tail_tiles * product.tail.parts * product.tail.blocks};
  Share hot{call.plan.tiles + tail_tiles, hot_tiles * product.hot.blocks};
  const int tail_steps = ceil_div(tail.units, kWarps) * product.tail.steps;
  const int hot_steps = ceil_div(hot.units, kWarps) * product.hot.steps;
  // total * block / blocks, without a 64-bit division
  const auto cut = [](unsigned total, unsigned block) {
    return int(total / gridDim.x * block + total % gridDim.x * block / gridDim.x);
  };
  if (tail_steps + hot_steps < kFewSteps * gridDim.x) {
    // Too little work to fill a ring twice: nearly every thread block keeps to one tier.
    const int begin = cut(tail_steps + hot_steps, blockIdx.x), end = cut(tail_steps + hot_steps, blockIdx.x + 1);
    tail.begin = begin, tail.end = end;
    hot.begin = max(begin - tail_steps, 0), hot.end = end - tail_steps;
  } else {
    tail.begin = cut(tail_steps, blockIdx.x), tail.end = cut(tail_steps, blockIdx.x + 1);
    hot.begin = cut(hot_steps, blockIdx.x), hot.end = cut(hot_steps, blockIdx.x + 1);
  }

  // The hot tier is bound by memory and the tail by instructions, so they should run side by side.
  const int hot_turn = (blockIdx.x / call.multiprocessors + blockIdx.x) % 2;
#pragma unroll 1
  for (int turn = 0; turn < 2; ++turn) {
    if (turn == hot_turn) run_share<HotCodec, kGroups, Ending>(call, product, hot);
    else run_share<TailCodec, kGroups, Ending>(call, product, tail);
  }
  await_predecessor();
}

template <template <class, int> class Ending>
void launch_stream(const Call& call, const Product& product, cudaStream_t stream) {
  const bool tall = call.tile_rows > kGroupRows;
  const auto kernel = tall ? stream_kernel<2, Ending> : stream_kernel<1, Ending>;
  const int shared_bytes = kWarps * (tall ? kRingBytes<2> : kRingBytes<1>);
  const int blocks = call.multiprocessors * resident_blocks(kernel, kWarps * kWarp, shared_bytes);
  launch(kernel, {dim3(blocks), kWarps * kWarp, shared_bytes}, stream, call, product);
}

}  // namespace

void stream_gate_up(const Call& call, const Product& product, cudaStream_t stream) {
  launch_stream<AddToProjection>(call, product, stream);
}

void stream_down(const Call& call, const Product& product, cudaStream_t stream) {
  launch_stream<AddToOutput>(call, product, stream);
}

}  // namespace laguna
