// How a thread block of the one-launch loop divides its shared memory.
#pragma once

#include <algorithm>

#include "layout.h"

namespace laguna {

constexpr int kDecodeTeams = 2;  // of four warps, which take a square of 128 x 128 weights each in turn
constexpr int kDecodeWarps = kDecodeTeams * kStrips;
constexpr int kDecodeRows = 2 * kGroupRows;
// A row of one strip's sums. The padding here and in `row_bytes` avoids bank conflicts.
constexpr int kSumRowBytes = kStrip * sizeof(float) + kChunkBytes;

// What the loop needs to know of one row's 128 rotated inputs.
struct alignas(8) BlockNote {
  float factor;  // undoes their power of two
  float sum;     // for a linear codebook's excess
};

struct DecodeNeeds {
  int rows, input_blocks;
  int block_bytes;  // of one row's staged inputs
  int step_bytes;   // the most of any matrix
  bool goes_on;     // after a block's sums, which then cannot take the rings' place
};

struct DecodeRoom {
  int ring_bytes;  // of one warp: its strip of one square, or of two
  int row_bytes;   // of rotated inputs
  int table_rows;  // the rows, in whole groups
  int sums, inputs, notes, bytes;

  // The rings take what is left of `budget`, but always hold one square.
  DecodeRoom(const DecodeNeeds& needs, int budget) {
    table_rows = ceil_div(needs.rows, kGroupRows) * kGroupRows;
    row_bytes = needs.input_blocks * needs.block_bytes + kChunkBytes;
    const int sum_bytes = kDecodeWarps * needs.rows * kSumRowBytes, input_bytes = needs.rows * row_bytes,
              note_bytes = needs.input_blocks * table_rows * sizeof(BlockNote);
    const int left = budget - needs.goes_on * sum_bytes - input_bytes - note_bytes;
    const int one_square = kBlockSteps * needs.step_bytes / kStrips;
    ring_bytes = std::clamp(left / kDecodeWarps / kChunkBytes * kChunkBytes, one_square, 2 * one_square);
    sums = needs.goes_on * kDecodeWarps * ring_bytes;
    inputs = std::max(kDecodeWarps * ring_bytes, sums + sum_bytes);
    notes = inputs + input_bytes;
    bytes = notes + note_bytes;
  }
};

}  // namespace laguna
