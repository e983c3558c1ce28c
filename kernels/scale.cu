// Brings each row of x into fp16's range by a power of two, while the routes are being planned.
// A thread block takes one row.
#include "call.h"
#include "numbers.cuh"

namespace laguna {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;

__global__ void __launch_bounds__(kThreads) scale_kernel(const __grid_constant__ Call call) {
  __shared__ float warp_peaks[kWarps];
  release_successor();
  const int64_t start = int64_t(blockIdx.x) * call.hidden;
  const ModelPair* row = static_cast<const ModelPair*>(call.x) + start / 2;
  const auto values_at = [&](int position) {
    const float2 low = widen(row[staged_channel(position) / 2]), high = widen(row[staged_channel(position + 2) / 2]);
    return float4{low.x, low.y, high.x, high.y};
  };

  float peak = 0;
#pragma unroll 8
  for (int position = 4 * threadIdx.x; position < call.hidden; position += 4 * kThreads) {
    peak = fmaxf(peak, peak_of(values_at(position)));
  }
  const RangeScale scale(block_peak(peak, warp_peaks));
  if (threadIdx.x == 0) call.row_factors[blockIdx.x] = scale.undo;
#pragma unroll 8
  for (int position = 4 * threadIdx.x; position < call.hidden; position += 4 * kThreads) {
    store(call.scaled + start + position, to_halves(values_at(position) * scale.apply));
  }
  // The next kernel waits for this one alone, and needs the plan too.
  if (blockIdx.x == 0) await_predecessor();
}

}  // namespace

void scale_rows(const Call& call, cudaStream_t stream) {
  launch(scale_kernel, {dim3(call.rows()), kThreads}, stream, call);
}

}  // namespace laguna
