// Where a weight, an input and a result lie. sglang_laguna/ops/packing.py writes these orders.
//
// A matrix is cut into blocks of 128 outputs, a block into steps of 64 inputs, and a step into
// four strips of 32 outputs. One warp decodes a strip into two 16 x 64 MMA operands ("fragments"):
//
//   lane = 4 * group + quarter      group: outputs 4 * group .. + 3 of the strip
//                                   quarter: inputs 16 * quarter .. + 15 of the step
//
// Weights are the A operand and rows of the batch the B operand, so one row costs 8, not 16.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define LAGUNA_INLINE __host__ __device__ __forceinline__
#else
#define LAGUNA_INLINE inline
#endif

namespace laguna {

constexpr int kWarp = 32;
constexpr int kBlock = 128;
constexpr int kStep = 64;
constexpr int kStrip = 32;
constexpr int kStrips = kBlock / kStrip;
constexpr int kSubsteps = kStep / 16;  // MMAs along a step
constexpr int kGroupRows = 8;          // rows of one MMA
constexpr int kStepRowBytes = 2 * kStep;

LAGUNA_INLINE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// The input channel at a position of a staged row. A lane owns 16 consecutive inputs, but an MMA
// hands it positions 2 * quarter + 8 * i, so bits 1-2 and 4-5 trade places.
LAGUNA_INLINE constexpr int staged_channel(int position) {
  return (position & ~0x36) | (position & 0x06) << 3 | (position & 0x30) >> 3;
}

// The output channel at a position of a tail result: a trellis ring pairs columns c and c + 8.
// Hot matrices are packed so that their results come out in order.
LAGUNA_INLINE constexpr int trellis_channel(int position) {
  return (position & ~0xF) | (position & 0xE) >> 1 | (position & 1) << 3;
}

// Byte offset of a position in a tile's staged inputs, [step][row][64 halves]. A step is one
// contiguous copy, already in the 128-byte swizzle that ldmatrix and wgmma read without conflicts.
LAGUNA_INLINE constexpr unsigned staged_offset(unsigned rows, unsigned row, unsigned position) {
  return (position / kStep * rows + row) * kStepRowBytes + ((position % kStep * 2) ^ (row % 8 * 16));
}

}  // namespace laguna
