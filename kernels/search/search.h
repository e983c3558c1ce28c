// One call of the trellis search, and its launchers.
#pragma once

#include "call.h"

namespace laguna {

constexpr int kRingWeights = 256, kStateBits = 16, kStates = 1 << kStateBits;

struct Search {
  const float* tiles;  // [count, 256], in ring order
  int count;
  const Half* values;  // [width, 65536], with a deviation near 1
  int width;           // the weights that a state gives
  int half_bits;       // twice the bits a weight
  float scale;         // from the tiles' unit to the values'
  float reach;         // scaled weights are clamped to this, which keeps costs finite in fp16
  int blocks;
  Half* history;  // `history_size` for each block
  int* states;    // [count, 256 / width]
};

// Zero for a rate and width that have no kernel.
int history_size(int width, int half_bits);

void search_tiles(const Search& search, cudaStream_t stream);

}  // namespace laguna
