// Between a low-latency dispatcher's rows, [expert][capacity][hidden] with only each expert's first
// few in use, and the plain rows that a call takes. A thread block moves one row at a time.
#include <cuda_fp8.h>

#include "masked_rows.h"
#include "numbers.cuh"

namespace laguna {
namespace {

constexpr int kThreads = 256;

struct Place {
  int expert, index;  // past the last row in use: -1, and how many are in use
};

// Each warp finds it for itself.
__device__ Place place_of(const MaskedRows& masked, int row) {
  const int lane = threadIdx.x % kWarp;
  int before = 0;
  for (int first = 0; first < masked.experts; first += kWarp) {
    const int count = first + lane < masked.experts ? max(0, min(masked.counts[first + lane], masked.capacity)) : 0;
    const int end = before + warp_inclusive_sum(count, lane);
    if (const int owner = __ffs(__ballot_sync(kAllLanes, row < end)) - 1; owner >= 0)
      return {first + owner, row - __shfl_sync(kAllLanes, end - count, owner)};
    before = __shfl_sync(kAllLanes, end, kWarp - 1);
  }
  return {-1, before};
}

__device__ int64_t start_of(const MaskedRows& masked, Place place) {
  return (int64_t(place.expert) * masked.capacity + place.index) * masked.hidden;
}

__device__ float scale_of(const Fp8Scales& scales, Place place, int block) {
  const uint32_t word = scales.words[place.expert * scales.strides[0] + place.index * scales.strides[1] +
                                     (scales.packed ? block / 4 : block) * scales.strides[2]];
  return bit_cast<float>(scales.packed ? (word >> block % 4 * 8 & 0xFF) << 23 : word);
}

__global__ void __launch_bounds__(kThreads)
    gather_kernel(MaskedRows masked, Fp8Scales scales, Half* x, int* ids, float* weights, int* live_rows) {
  pdl_wait();
  pdl_release();
  if (blockIdx.x == 0) {
    const int count = place_of(masked, INT32_MAX).index;
    if (threadIdx.x == 0) *live_rows = count;
  }
  for (int row = blockIdx.x; row < masked.most_rows; row += gridDim.x) {
    const Place place = place_of(masked, row);
    if (place.expert < 0) break;
    if (threadIdx.x == 0) ids[row] = place.expert, weights[row] = 1;
    for (int channel = 8 * threadIdx.x; channel < masked.hidden; channel += 8 * kThreads) {
      const int64_t source = start_of(masked, place) + channel;
      Half* target = x + int64_t(row) * masked.hidden + channel;
      if (!scales.words) {
        store(target, load<uint4>(static_cast<const Half*>(masked.values) + source));
        continue;
      }
      const uint2 bytes = load<uint2>(static_cast<const uint8_t*>(masked.values) + source);
      const float scale = scale_of(scales, place, channel / kBlock);
      const auto pair = [&](uint16_t two) {
        const float2 values = __half22float2(__nv_cvt_fp8x2_to_halfraw2(two, __NV_E4M3));
        return to_model(values.x * scale, values.y * scale, masked.is_bfloat16);
      };
      store(target, uint4{pair(bytes.x), pair(bytes.x >> 16), pair(bytes.y), pair(bytes.y >> 16)});
    }
  }
}

// Rows beyond the caller's bound were not computed, and come out as NaN.
__global__ void __launch_bounds__(kThreads) scatter_kernel(MaskedRows masked, const float* totals) {
  pdl_wait();
  pdl_release();
  for (int row = blockIdx.x;; row += gridDim.x) {
    const Place place = place_of(masked, row);
    if (place.expert < 0) break;
    for (int channel = 4 * threadIdx.x; channel < masked.hidden; channel += 4 * kThreads) {
      const float4 values = row < masked.most_rows ? load<float4>(totals + int64_t(row) * masked.hidden + channel)
                                                   : float4{NAN, NAN, NAN, NAN};
      store(static_cast<Half*>(masked.values) + start_of(masked, place) + channel,
            uint2{to_model(values.x, values.y, masked.is_bfloat16), to_model(values.z, values.w, masked.is_bfloat16)});
    }
  }
}

}  // namespace

void gather_masked(const MaskedRows& masked, const Fp8Scales& scales, Half* x, int* ids, float* weights, int* live_rows,
                   cudaStream_t stream) {
  launch(gather_kernel, {dim3(masked.expected_rows), kThreads}, stream, masked, scales, x, ids, weights, live_rows);
}

void scatter_masked(const MaskedRows& masked, const float* totals, cudaStream_t stream) {
  launch(scatter_kernel, {dim3(masked.expected_rows), kThreads}, stream, masked, totals);
}

}  // namespace laguna
