// Adds up the thread blocks that shared a block's depth. Nobody waits: each warp leaves its rows in global
// memory, and the last of the warps with those rows adds all of them, always in one order.
#pragma once

#include "decode/room.h"
#include "numbers.cuh"

namespace laguna {

struct SplitSums {
  float4* partials;    // [row][split][lane], of this block of outputs
  uint32_t* arrivals;  // [warp]; zero between launches
  int split, splits;

  __device__ __forceinline__ void leave(int row, float4 sums) const {
    partials[(row * splits + split) * kWarp + threadIdx.x % kWarp] = sums;
  }

  // Call it once, after the warp has left all its rows.
  __device__ __forceinline__ bool is_last() const {
    __syncwarp();
    const bool last = threadIdx.x % kWarp == 0 && arrives_last(arrivals + threadIdx.x / kWarp, splits);
    __syncwarp();
    return __shfl_sync(kAllLanes, int(last), 0);
  }

  // Of kRows rows that lie kDecodeWarps apart, but for those from `rows` on. Each trip to L2 is a tenth of a
  // small layer's time, so many loads go at once.
  template <int kRows>
  __device__ __forceinline__ void add(float4 (&totals)[kRows], int first_row, int rows) const {
    constexpr int kAtOnce = kRows == 1 ? 8 : 12 / kRows;
#pragma unroll
    for (float4& total : totals) total = {};
    const float4* terms_of[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      terms_of[i] = partials + min(first_row + i * kDecodeWarps, rows - 1) * splits * kWarp + threadIdx.x % kWarp;
#pragma unroll 1
    for (int left = splits; left > 0; left -= kAtOnce) {
      float4 terms[kAtOnce * kRows];
#pragma unroll
      for (int i = 0; i < kAtOnce * kRows; ++i)
        terms[i] = i / kRows < left ? load_from_l2(terms_of[i % kRows] + i / kRows * kWarp) : float4{};
#pragma unroll
      for (int i = 0; i < kAtOnce * kRows; ++i) totals[i % kRows] = totals[i % kRows] + terms[i];
#pragma unroll
      for (const float4*& next : terms_of) next += kAtOnce * kWarp;
    }
  }
};

}  // namespace laguna
