// Arithmetic on words of two fp16 numbers, each result rounded once.
#pragma once

#include <platform/device.cuh>

namespace laguna {

__device__ __forceinline__ __half2 as_halves(uint32_t word) { return reinterpret_cast<const __half2&>(word); }
__device__ __forceinline__ uint32_t as_word(__half2 halves) { return reinterpret_cast<const uint32_t&>(halves); }

// One of a word's halves, twice. It folds into the instruction that takes it.
__device__ __forceinline__ uint32_t twice(uint32_t word, bool high) {
  return as_word(high ? __high2half2(as_halves(word)) : __low2half2(as_halves(word)));
}

__device__ __forceinline__ uint32_t subtract_halves(uint32_t a, uint32_t b) {
  return as_word(__hsub2(as_halves(a), as_halves(b)));
}

__device__ __forceinline__ uint32_t add_squares(uint32_t sums, uint32_t roots) {
  return as_word(__hfma2(as_halves(roots), as_halves(roots), as_halves(sums)));
}

// Of numbers that are not negative.
__device__ __forceinline__ uint32_t least_halves(uint32_t a, uint32_t b) {
  return as_word(__hmin2(as_halves(a), as_halves(b)));
}

__device__ __forceinline__ uint32_t least_in_warp(uint32_t value) { return __reduce_min_sync(0xFFFFFFFF, value); }

}  // namespace laguna
