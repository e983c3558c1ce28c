// How a linear layer reads its inputs and writes its results, four channels a lane.
#pragma once

#include "linear/product.h"
#include "numbers.cuh"

namespace laguna {

// Channels that no column feeds are zero: padding, or another rank's share of a run of 128.
__device__ __forceinline__ uint2 read_inputs(const Product& product, int row, int input_block, int lane) {
  const int column = input_block * kBlock + 4 * lane - product.first_input;
  const Half* values = product.x + column + int64_t(row) * product.x_stride;
  return unsigned(column) < unsigned(product.inputs) ? load<uint2>(values) : uint2{};
}

// Made ahead of the sums, so that its loads are done when they are.
class OutputBlock {
 public:
  __device__ static void prefetch(const Linear& linear, int block, int lane) {
    const void* vector = lane < 4 ? linear.svh : lane < 8 ? static_cast<const void*>(linear.targets) : linear.bias;
    if (lane < 12 && vector) prefetch_line(static_cast<const float*>(vector) + block * kBlock + lane % 4 * 32);
  }

  __device__ __forceinline__ OutputBlock(const Linear& linear, int block, int lane)
      : svh_(load<float4>(linear.svh + block * kBlock + 4 * lane)),
        bias_(linear.bias ? load<float4>(linear.bias + block * kBlock + 4 * lane) : float4{}),
        targets_(load<int4>(linear.targets + block * kBlock + 4 * lane)) {}

  // Whether the lane's four results go out in one store.
  __device__ __forceinline__ bool is_whole(const Product& product) const {
    const int first = targets_.x;
    return product.out_is_aligned && first % 4 == 0 && first >= 0 && targets_.y == first + 1 &&
           targets_.z == first + 2 && targets_.w == first + 3;
  }

  // For a caller that knows the type, and that the lane `is_whole`.
  template <bool kIsBfloat16>
  __device__ __forceinline__ void write_whole(const Product& product, int row, float4 rotated) const {
    const float4 v = results(rotated);
    store(static_cast<Half*>(product.out) +
              (uint64_t(uint32_t(row)) * uint32_t(product.out_stride) + uint32_t(targets_.x)),
          uint2{to_model(v.x, v.y, kIsBfloat16), to_model(v.z, v.w, kIsBfloat16)});
  }

  __device__ __forceinline__ void write(const Product& product, int row, float4 rotated) const {
    const float4 v = results(rotated);
    const int64_t start = int64_t(row) * product.out_stride;
    const int first = targets_.x;
    const bool whole = is_whole(product);
    if (product.out_type == OutputType::kFloat32) {
      float* out = static_cast<float*>(product.out) + start;
      if (whole) store(out + first, v);
      else scatter(out, v.x, v.y, v.z, v.w);
    } else {
      const bool is_bfloat16 = product.out_type == OutputType::kBfloat16;
      const uint2 pairs{to_model(v.x, v.y, is_bfloat16), to_model(v.z, v.w, is_bfloat16)};
      Half* out = static_cast<Half*>(product.out) + start;
      if (whole) store(out + first, pairs);
      else scatter<Half>(out, pairs.x, pairs.x >> 16, pairs.y, pairs.y >> 16);
    }
  }

 private:
  __device__ __forceinline__ float4 results(float4 rotated) const {
    return {fmaf(rotated.x, svh_.x, bias_.x), fmaf(rotated.y, svh_.y, bias_.y), fmaf(rotated.z, svh_.z, bias_.z),
            fmaf(rotated.w, svh_.w, bias_.w)};
  }

  template <class Value>
  __device__ __forceinline__ void scatter(Value* out, Value x, Value y, Value z, Value w) const {
    if (targets_.x >= 0) out[targets_.x] = x;
    if (targets_.y >= 0) out[targets_.y] = y;
    if (targets_.z >= 0) out[targets_.z] = z;
    if (targets_.w >= 0) out[targets_.w] = w;
  }

  float4 svh_, bias_;
  int4 targets_;
};

}  // namespace laguna
