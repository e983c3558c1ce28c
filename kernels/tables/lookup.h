// A lookup in a table in the row format of sglang_laguna/formats/rows.py, and its launcher.
#pragma once

#include "call.h"

namespace laguna {

constexpr int kRotatedRing = 256, kMostRingValues = 4096;

enum class RowType { kFloat16, kBfloat16, kFloat32 };

struct Lookup {
  const uint16_t* codes;  // [rows, rings, 1 + ring_values * bits / 16], on the card or in host memory
  int64_t rows;
  int rings, ring_values, bits;
  const int64_t* ids;     // [count], in the whole table
  const int64_t* places;  // [count], in `codes`; without them, an id's place is `id - first_id`
  int64_t count, first_id;
  const Half* signs;      // [rings, 256] for rotated rings, and else null
  const Half* bias;       // [heads, width] for the others
  const int64_t* starts;  // [heads]
  int heads;
  void* out;  // [count, width]; zeros where a place lies outside `codes`
  int width;
  RowType type;
};

void look_up(const Lookup& lookup, cudaStream_t stream);

}  // namespace laguna
