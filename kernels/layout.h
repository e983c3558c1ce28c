// Where a weight, an input and a result lie. sglang_laguna/ops/packing.py writes the weights' order.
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
constexpr int kBlockSteps = kBlock / kStep;
constexpr int kSubsteps = kStep / 16;  // fp16 MMAs along a step
constexpr int kGroupRows = 8;          // rows of one MMA
constexpr int kLineBytes = 128;        // of L2
constexpr int kChunkBytes = 16;        // what one thread copies, and what a swizzle moves

// Thread blocks a multiprocessor. The code for other cards needs more registers, and must not spill.
constexpr int resident_by_card(int on_hopper, int elsewhere) { return LAGUNA_ARCH == 90 ? on_hopper : elsewhere; }

LAGUNA_INLINE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// How a GEMM's inputs are coded. The integer formats serve linear codebooks alone.
enum class Format {
  kHalf,   // fp16
  kLimbs,  // 15-bit fixed point: a step's 64 high bytes, then its 64 low bytes, both signed
  kInt8,
};

// Room for a block of one row's inputs, in any format.
constexpr int kInputBlockBytes = 2 * kBlock;

LAGUNA_INLINE constexpr int step_row_bytes(Format format) { return format == Format::kInt8 ? kStep : 2 * kStep; }

// The input channel at a position of a staged fp16 row. A lane owns 16 consecutive inputs, but an
// MMA hands it positions 2 * quarter + 8 * i, so bits 1-2 and 4-5 trade places.
LAGUNA_INLINE constexpr int staged_channel(int position) {
  return (position & ~0x36) | (position & 0x06) << 3 | (position & 0x30) >> 3;
}

// The same for any format. An int8 MMA hands a lane positions 4 * quarter + 16 * i and the next three.
LAGUNA_INLINE constexpr int staged_channel(Format format, int position) {
  if (format == Format::kHalf) return staged_channel(position);
  if (format == Format::kLimbs) return position;
  return (position & ~0x3E) | (position & 0x0E) << 2 | (position & 0x30) >> 3;
}

// The output channel at a position of a tail result: a trellis ring pairs columns c and c + 8.
// Hot matrices are packed so that their results come out in order.
LAGUNA_INLINE constexpr int trellis_channel(int position) {
  return (position & ~0xF) | (position & 0xE) >> 1 | (position & 1) << 3;
}

// Where a byte of one row's step lies among the rows, in the swizzle that ldmatrix and wgmma read
// without bank conflicts.
LAGUNA_INLINE constexpr unsigned swizzled(Format format, unsigned row, unsigned byte) {
  const unsigned turn = format == Format::kInt8 ? row / 2 % 4 : row % 8;
  return row * step_row_bytes(format) + (byte ^ turn * kChunkBytes);
}

// Inputs staged for one tile lie [step][row], already swizzled, so that a step is one contiguous copy.
LAGUNA_INLINE constexpr unsigned tiled_offset(Format format, unsigned rows, unsigned row, unsigned step,
                                              unsigned byte) {
  return step * rows * step_row_bytes(format) + swizzled(format, row, byte);
}

}  // namespace laguna
