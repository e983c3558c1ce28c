#include "gemm/tiled.cuh"

void laguna::tiled_int8(const Call& call, const Gemm& gemm, cudaStream_t stream) {
  launch_tiled<true, kTallRows, 48, 96, 128, 160, 176>(call, gemm, stream);
}
