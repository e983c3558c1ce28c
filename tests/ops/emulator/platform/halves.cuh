// kernels/platform/halves.cuh for the host. A search takes 10^8 of these, so they use the compiler's fp16.
#pragma once

#include <platform/device.cuh>

namespace laguna {

template <class Operation>
uint32_t on_halves(uint32_t a, uint32_t b, Operation operation) {
  _Float16 left[2], right[2];
  memcpy(left, &a, 4), memcpy(right, &b, 4);
  for (int i = 0; i < 2; ++i) left[i] = _Float16(operation(float(left[i]), float(right[i])));
  memcpy(&a, left, 4);
  return a;
}

inline uint32_t twice(uint32_t word, bool high) { return (high ? word >> 16 : word & 0xFFFF) * 0x10001; }

inline uint32_t subtract_halves(uint32_t a, uint32_t b) {
  return on_halves(a, b, [](float left, float right) { return left - right; });
}

inline uint32_t add_squares(uint32_t sums, uint32_t roots) {
  return on_halves(sums, roots, [](float sum, float root) { return sum + root * root; });
}

inline uint32_t least_halves(uint32_t a, uint32_t b) {
  return std::min(a & 0xFFFF, b & 0xFFFF) | std::min(a & 0xFFFF0000, b & 0xFFFF0000);
}

inline uint32_t least_in_warp(uint32_t value) { return ~__reduce_max_sync(0xFFFFFFFF, ~value); }

}  // namespace laguna
