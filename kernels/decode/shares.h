// How the thread blocks of a few tokens' GEMM share its squares. Each tile's matrices lie end to end:
//
//     tile 0                          tile 1
//     gate ----------- up ----------- gate ----------- up -----------
//     | block 0 | block 1 | block 2 | block 3 | ...                      thread blocks
//
// Going on into another matrix costs a restart, so where gaps cost less, each matrix starts with a thread block.
#pragma once

#include <algorithm>

#include "call.h"

namespace laguna {

struct Shares {
  int squares;       // of a thread block
  int tile_squares;  // from one tile to the next
};

inline int most_parts(const Gemm& gemm) { return std::max(gemm.hot.parts, gemm.tail.parts); }

// Blocks of outputs in a tile.
inline int most_units(const Gemm& gemm) {
  return std::max(gemm.hot.parts * gemm.hot.blocks, gemm.tail.parts * gemm.tail.blocks);
}

inline Shares shares_of(const Gemm& gemm, int tiles, int thread_blocks) {
  constexpr int kFewestSquares = 4, kRestartSquares = 2;
  const auto squares = [](const Matrices& sizes) { return sizes.parts * sizes.blocks * sizes.steps / kBlockSteps; };
  const int size = std::max(squares(gemm.hot), squares(gemm.tail)), parts = most_parts(gemm);
  const int even = std::max(ceil_div(tiles * size, thread_blocks), kFewestSquares);
  const int each = thread_blocks / tiles / parts * parts;
  const int aligned = each > 0 ? std::max(ceil_div(size, each), kFewestSquares) : INT32_MAX;
  if (aligned > even + kRestartSquares) return {even, size};
  return {aligned, parts * ceil_div(ceil_div(size, parts), aligned) * aligned};
}

}  // namespace laguna
