// A low-latency dispatcher's rows, and the launchers that move them.
#pragma once

#include "call.h"

namespace laguna {

struct MaskedRows {
  void* values;       // [expert][capacity][hidden]
  const int* counts;  // of each expert's rows in use
  int experts, capacity, hidden;
  int most_rows, expected_rows;  // in use, over all experts
  bool is_bfloat16;
};

// One for each block of channels.
struct Fp8Scales {
  const uint32_t* words;  // null unless the values are FP8
  int64_t strides[3];
  bool packed;  // a word is four exponents, not a float
};

void gather_masked(const MaskedRows& masked, const Fp8Scales& scales, Half* x, int* ids, float* weights, int* live_rows,
                   cudaStream_t stream);
void scatter_masked(const MaskedRows& masked, const float* totals, cudaStream_t stream);

}  // namespace laguna
