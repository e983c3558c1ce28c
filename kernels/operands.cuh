// How the three product kernels address their weights, inputs and results.
#pragma once

#include "call.h"
#include "codecs.cuh"

namespace laguna {

// The sums of one strip: [fragment][group of 8 rows][MMA accumulator].
template <int kGroups>
using StripSums = float[2][kGroups][4];

// A lane holds four consecutive results of rows 2 * quarter and the next, in each group.
template <int kGroups>
__device__ __forceinline__ float4 lane_results(const StripSums<kGroups>& sums, int group, int odd) {
  return {sums[0][group][odd], sums[0][group][2 + odd], sums[1][group][odd], sums[1][group][2 + odd]};
}

__device__ __forceinline__ int lane_row(int lane, int group, int odd) {
  return group * kGroupRows + lane % 4 * 2 + odd;
}

__device__ __forceinline__ const uint8_t* block_weights(const Matrices& matrices, int step_bytes, const Tile& tile,
                                                        int part, int block) {
  const int index = (tile.slot * matrices.parts + part) * matrices.blocks + matrices.first_block + block;
  return matrices.weights + int64_t(index) * (matrices.steps * step_bytes);
}

__device__ __forceinline__ const uint8_t* part_inputs(const Product& product, const Matrices& matrices,
                                                      const Tile& tile, int part) {
  const Half* inputs = product.inputs + int64_t(tile.first - product.base_position) * product.input_stride;
  return reinterpret_cast<const uint8_t*>(inputs) + part * matrices.steps * tile.rows * kStepRowBytes;
}

template <class Result>
__device__ __forceinline__ Result* block_results(const Product& product, const Matrices& matrices, const Tile& tile,
                                                 int part, int block) {
  return static_cast<Result*>(product.results) + int64_t(tile.first - product.base_position) * product.result_stride +
         (part * matrices.live_blocks + block) * kBlock;
}

}  // namespace laguna
