// From an expert's gate and up to the input of its down. sglang_laguna/formats/activation.py specifies it.
#pragma once

#include <cmath>

#include "call.h"
#include "numbers.cuh"

namespace laguna {

// Comparisons, since fminf would turn a NaN into the limit.
__device__ __forceinline__ float4 clamp(float4 values, float low, float high) {
  const auto one = [&](float value) { return value > high ? high : value < low ? low : value; };
  return {one(values.x), one(values.y), one(values.z), one(values.w)};
}

// value * sigmoid(-exponent * ln 2)
__device__ __forceinline__ float times_sigmoid(float value, float exponent) {
  return __fdividef(value, 1 + exp2f(exponent));
}

// Both come with their biases. Without a gate, `gate` is the one projection's result and `up` is ignored.
// kOnlySwiglu promises `Activation::is_swiglu`, and leaves out the code of all else.
template <bool kOnlySwiglu = false>
__device__ __forceinline__ float4 activated(const Activation& activation, float4 gate, float4 up) {
  constexpr float kLog2E = 1.44269504f, kRootOfHalf = 0.70710678f;
  if (activation.up_limit < INFINITY) {
    gate = clamp(gate, -INFINITY, activation.gate_limit);
    up = clamp(up, -activation.up_limit, activation.up_limit);
  }
  const auto with = [&](auto function) {
    const auto one = [&](float gate, float up) {
      return function(gate) * (kOnlySwiglu || activation.gated ? up + activation.up_offset : 1.0f);
    };
    return float4{one(gate.x, up.x), one(gate.y, up.y), one(gate.z, up.z), one(gate.w, up.w)};
  };
  if (kOnlySwiglu || activation.function == Activation::kSilu) {
    const float slope = activation.sharpness * -kLog2E;
    return with([&](float x) { return times_sigmoid(x, slope * x); });
  }
  if (activation.function == Activation::kGelu) return with([](float x) { return 0.5f * x * erfcf(-kRootOfHalf * x); });
  // (1 + tanh(y)) / 2 is sigmoid(2 y).
  if (activation.function == Activation::kGeluTanh)
    return with([](float x) { return times_sigmoid(x, -kLog2E * 1.59576912f * x * (1 + 0.044715f * x * x)); });
  return with([](float x) { return x < 0 ? 0 : x * x; });
}

}  // namespace laguna
