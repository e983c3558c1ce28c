// Marks the rows in which one channel has much of the energy. int8's rounding follows that channel,
// and would drown the others. A warp takes one row.
#include "call.h"
#include "routing/routes.cuh"

namespace laguna {
namespace {

constexpr int kWarps = 4;

__global__ void __launch_bounds__(kWarps* kWarp) massive_rows_kernel(const __grid_constant__ Call call) {
  pdl_wait();
  pdl_release();
  const int lane = threadIdx.x % kWarp, token = blockIdx.x * kWarps + threadIdx.x / kWarp;
  if (token >= live_routes(call) / call.top_k) return;
  const Half* x = static_cast<const Half*>(call.x) + int64_t(token) * call.hidden;
  float peak = 0, energy = 0;
#pragma unroll 8
  for (int channel = 4 * lane; channel < call.hidden; channel += kBlock) {
    const float4 values = from_model(load<uint2>(x + channel), call.is_bfloat16), squares = values * values;
    peak = fmaxf(peak, peak_of(squares));
    energy += squares.x + squares.y + squares.z + squares.w;
  }
  energy = warp_sum(energy), peak = warp_peak(peak);
  if (lane == 0) call.plan.massive[token] = peak > call.massive_share * energy;
}

}  // namespace

void find_massive_rows(const Call& call, cudaStream_t stream) {
  launch(massive_rows_kernel, {dim3(ceil_div(call.tokens(), kWarps)), kWarps * kWarp}, stream, call);
}

}  // namespace laguna
