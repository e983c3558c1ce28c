// fp32 to the model's dtype. Unlike torch's cast, it launches while the layer's last kernel runs.
#include "call.h"
#include "numbers.cuh"

namespace laguna {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    cast_kernel(const float4* values, uint4* out, int64_t octets, bool is_bfloat16) {
  // It is so short that the next kernel needs all of this time to start.
  pdl_release();
  pdl_wait();
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (index >= octets) return;
  const auto pair = [&](float low, float high) { return to_model(low, high, is_bfloat16); };
  const float4 a = values[2 * index], b = values[2 * index + 1];
  out[index] = {pair(a.x, a.y), pair(a.z, a.w), pair(b.x, b.y), pair(b.z, b.w)};
}

}  // namespace

void cast(const float* values, void* out, int64_t count, bool is_bfloat16, cudaStream_t stream) {
  const int64_t octets = count / 8;
  launch(cast_kernel, {dim3((octets + kThreads - 1) / kThreads), kThreads}, stream,
         reinterpret_cast<const float4*>(values), static_cast<uint4*>(out), octets, is_bfloat16);
}

}  // namespace laguna
