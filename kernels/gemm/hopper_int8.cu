#include "gemm/hopper.cuh"

void laguna::hopper_int8(const Call& call, const Gemm& gemm, cudaStream_t stream) {
  launch_hopper<true, kHopperInt8Rows, 32, 80, 96, 128, 160>(call.plan, gemm, call.card, stream);
}
