#include "gemm/hopper.cuh"

void laguna::hopper_short(const Call& call, const Gemm& gemm, cudaStream_t stream) {
  launch_hopper<false, kHopperShortRows, 8, 16, 24, 32, 40, 48>(call.plan, gemm, call.card, stream);
}
