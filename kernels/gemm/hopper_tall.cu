#include "gemm/hopper.cuh"

void laguna::hopper_tall(const Call& call, const Gemm& gemm, cudaStream_t stream) {
  launch_hopper<false, kHopperTallRows, 32, 64, 72, 80, 88, 96, 112, 128, 144, 152, 160, 168, 176>(call.plan, gemm,
                                                                                                   call.card, stream);
}
