// How a thread block of the one-launch loop divides its shared memory.
#pragma once

#include <algorithm>

#include "layout.h"

namespace laguna {

constexpr int kDecodeTeams = 2;  // of four warps, which take a step each in turn
constexpr int kDecodeWarps = kDecodeTeams * kStrips;
constexpr int kDecodeStages = 3;
constexpr int kDecodeRows = 2 * kGroupRows;
// A row of one strip's sums. The padding here and in `row_bytes` avoids bank conflicts.
constexpr int kSumRowBytes = kStrip * sizeof(float) + kChunkBytes;

// What the loop needs to know of one row's 128 rotated inputs.
struct alignas(8) BlockNote {
  float factor;  // undoes their power of two
  float sum;
};

struct DecodeRoom {
  int ring_bytes;  // of one warp: its stages, and at the end its sums
  int row_bytes;   // of rotated inputs
  int table_rows;  // the rows, in whole groups
  int inputs, notes, bytes;

  DecodeRoom(int rows, int input_blocks, int step_bytes) {
    table_rows = ceil_div(rows, kGroupRows) * kGroupRows;
    ring_bytes = std::max(kDecodeStages * step_bytes / kStrips, table_rows * kSumRowBytes);
    row_bytes = input_blocks * kInputBlockBytes + kChunkBytes;
    inputs = kDecodeWarps * ring_bytes;
    notes = inputs + rows * row_bytes;
    bytes = notes + input_blocks * table_rows * sizeof(BlockNote);
  }
};

}  // namespace laguna
