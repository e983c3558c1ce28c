// Before the tiles: brings the rows into range and rotates them. A thread block takes one row for one part.
#include <algorithm>

#include "linear/edges.cuh"
#include "rotation.cuh"

namespace laguna {
namespace {

constexpr int kMostWarps = 24;

// The tiled kernels take all of a multiprocessor's registers, so they start too late to fetch their own first weights.
__device__ __forceinline__ void prefetch_first_weights(const Product& product, int warp, int warps, int lane) {
  constexpr int kWarpBytes = kWarp * 128, kWarpsAShare = 4;
  const Linear& linear = product.linear;
  const int shares = min(linear.blocks * product.splits, 4 * product.card.multiprocessors);
#pragma unroll 1
  for (unsigned piece = warp; piece < shares * kWarpsAShare; piece += warps) {
    const int block = piece / kWarpsAShare % linear.blocks, split = piece / kWarpsAShare / linear.blocks;
    const LinearPart& part = linear.parts[linear.part_with(&LinearPart::first_block, block)];
    const uint8_t* line =
        linear.weights_at(part, block, product.split_start(split)) + piece % kWarpsAShare * kWarpBytes + 128 * lane;
    if (line < linear.weights_at(part, block + 1, 0)) prefetch_line(line);
    if (split == 0 && piece % kWarpsAShare == 0) OutputBlock::prefetch(linear, block, lane);
  }
}

// A warp keeps kHeld blocks in registers between finding the peak and rotating.
template <int kHeld, bool kIsBfloat16>
__global__ void __launch_bounds__(kMostWarps* kWarp, 1) stage_inputs_kernel(const __grid_constant__ Product product) {
  __shared__ float warp_peaks[kMostWarps];
  const Linear& linear = product.linear;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const int tile_start = blockIdx.y * product.tile_rows, row = tile_start + blockIdx.x, part = blockIdx.z;
  const int tile_rows = min(product.tile_rows, product.rows - tile_start), blocks = linear.input_blocks;
  const Half* suh = linear.suh + part * blocks * kBlock;
  if (threadIdx.x < 2 * blocks) prefetch_line(suh + 64 * threadIdx.x);
  if (part + blockIdx.y == 0) prefetch_first_weights(product, blockIdx.x * warps + warp, gridDim.x * warps, lane);
  const uint32_t block_bytes = tile_rows * kInputBlockBytes;
  const auto offset_of = [&](int channel) {
    const uint32_t tile = (tile_start * gridDim.z + part * tile_rows) * blocks * kInputBlockBytes;
    return settled(tile + tiled_offset(Format::kHalf, tile_rows, blockIdx.x, channel / kStep,
                                       2 * staged_channel(channel % kStep)));
  };
  const uint32_t offsets[2] = {offset_of(4 * lane), offset_of(4 * lane + 2)};
  const uint32_t first_sum = settled((row * gridDim.z + part) * blocks);
  const auto rotate = Rotation<false>(lane).settle();
  pdl_wait();
  pdl_release();
  if (row >= product.rows) return;

  float4 held[kHeld];
  const auto read = [&](int first) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int block = min(first + i, blocks - 1);
      held[i] = from_model(read_inputs(product, row, block, lane), kIsBfloat16) *
                from_halves(load<uint2>(suh + block * kBlock + 4 * lane));
    }
  };
  float peak = 0;
  int first = warp * kHeld;
#pragma unroll 1
  for (;; first += kHeld * warps) {
    read(first);
#pragma unroll
    for (const float4& values : held) peak = larger(peak, peak_of(values));
    if (first + kHeld * warps >= blocks) break;
  }
  const RangeScale range(block_peak(peak, warp_peaks));
  if (threadIdx.x == 0) {
    product.factors[row * gridDim.z + part] = range.undo;
    if (row + part == 0) *product.work_counter = 0;
  }
  // Backwards, from the blocks that are still held.
#pragma unroll 1
  for (;; read(first)) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const uint2 rotated = to_halves(rotate(to_halves(held[i] * range.apply)));
      const uint32_t block = min(first + i, blocks - 1);  // one past the last repeats it, in place of a branch
      store(product.tile_inputs + (block * block_bytes + offsets[0]), rotated.x);
      store(product.tile_inputs + (block * block_bytes + offsets[1]), rotated.y);
      product.input_sums[first_sum + block] = warp_sum(rotated);
    }
    if ((first -= kHeld * warps) < 0) break;
  }
}

template <int kHeld>
void launch_with(const Product& product, cudaStream_t stream) {
  const int warps = std::min(kMostWarps, ceil_div(product.linear.input_blocks, kHeld));
  const dim3 blocks(std::min(product.tile_rows, product.rows), product.tiles(), product.linear.part_count);
  launch(product.is_bfloat16 ? stage_inputs_kernel<kHeld, true> : stage_inputs_kernel<kHeld, false>,
         {blocks, warps * kWarp}, stream, product);
}

}  // namespace

// A few rows wait for latency, and many for the instructions with which each warp starts.
void stage_inputs(const Product& product, cudaStream_t stream) {
  const int blocks = product.rows * product.linear.part_count * product.linear.input_blocks;
  (blocks <= 64 * product.card.multiprocessors ? launch_with<3> : launch_with<6>)(product, stream);
}

}  // namespace laguna
