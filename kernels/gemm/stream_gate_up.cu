#include "gemm/stream.cuh"

void laguna::stream_gate_up(const Call& call, const Gemm& gemm, cudaStream_t stream) {
  // Other builds are spared the second kernel. The first one is right for any call, since staging leaves a plan.
  if constexpr (LinearCodecs::kCount < TailCodecs::kCount && !kIsForSmallCard) {
    if (call.skips_plan_kernel()) return launch_stream<AddToProjection, 2, true>(call, gemm, stream);
  }
  launch_stream<AddToProjection, 2>(call, gemm, stream);
}
