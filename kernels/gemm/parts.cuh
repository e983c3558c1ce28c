// How the GEMM kernels find a matrix's weights, inputs and results.
#pragma once

#include "call.h"
#include "codecs/dispatch.cuh"

namespace laguna {

// One of an expert's matrices in a GEMM.
struct Part {
  const uint8_t* weights;  // [block][step]
  int slice, projection;
  int codec, step_bytes, blocks, steps;
  int input_block;                // where its inputs start in a row
  int result_block, result_step;  // where its first results go in a row, and each next block's

  __device__ __forceinline__ Part(const Gemm& gemm, bool hot, int slot, int part) {
    const Matrices& matrices = hot ? gemm.hot : gemm.tail;
    const Tier& tier = matrices.tier;
    const bool alternates = !gemm.is_down && !tier.paired;
    slice = slot * tier.slices + (alternates ? part / 2 : part);
    projection = gemm.is_down ? kDown : alternates ? part % 2 : kGate;
    const Span span = tier.spans[slice];
    codec = tier.codecs[slice * kProjections + projection];
    weights = tier.weights + tier.offsets[slice * kProjections + projection];
    step_bytes = AllCodecs::step_bytes(codec);
    if (gemm.is_down) {
      blocks = span.blocks > 0 ? matrices.blocks : 0;
      steps = span.blocks * kBlockSteps;
      weights += int64_t(gemm.first_block) * (steps * step_bytes);
      input_block = span.first;
      result_block = part * matrices.blocks, result_step = 1;
    } else {
      blocks = tier.paired ? 2 * span.blocks : span.blocks;
      steps = matrices.steps;
      const int copy = hot                  ? 0
                       : gemm.input_vectors ? gemm.first_shared_copy + gemm.input_vectors[2 * slice + projection]
                                            : part;
      input_block = copy * (steps / kBlockSteps);
      result_block = 2 * span.first + projection, result_step = tier.paired ? 1 : 2;
    }
  }

  __device__ const uint8_t* block_weights(int block) const { return weights + int64_t(block) * (steps * step_bytes); }

  // Its first step: of the buffer's first row if the rows are gathered, else of the whole tile.
  __device__ const uint8_t* inputs(const Gemm& gemm, const Tile& tile) const {
    const int64_t before = gemm.input_rows
                               ? input_block
                               : int64_t(tile.first - gemm.base_position) * gemm.input_blocks + input_block * tile.rows;
    return gemm.inputs + before * kInputBlockBytes;
  }

  template <class Result>
  __device__ Result* block_results(const Gemm& gemm, const Tile& tile, int block) const {
    return static_cast<Result*>(gemm.results) + int64_t(tile.first - gemm.base_position) * gemm.result_stride +
           (result_block + block * result_step) * kBlock;
  }
};

// Lets the next kernel start, but not before the plan is whole: later kernels read it without waiting.
__device__ __forceinline__ void await_plan(const Gemm& gemm) {
  if (!gemm.plan_is_ready) pdl_wait();
  pdl_release();
}

// The row of the inputs that a position reads.
__device__ __forceinline__ int input_row(const Gemm& gemm, int position) {
  return gemm.input_rows ? gemm.input_rows[position] - gemm.first_row : position - gemm.base_position;
}

// Where a gathered row starts, counted in chunks so that 32 bits reach any.
__device__ __forceinline__ uint32_t gathered_chunk(const Gemm& gemm, const int* input_rows, int position) {
  return uint32_t(input_rows[position] - gemm.first_row) *
         uint32_t(gemm.input_blocks * (kInputBlockBytes / kChunkBytes));
}

}  // namespace laguna
