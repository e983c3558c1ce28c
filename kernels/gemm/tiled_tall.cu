#include "gemm/tiled.cuh"

void laguna::tiled_tall(const Call& call, const Gemm& gemm, cudaStream_t stream) {
  launch_tiled<false, kTallRows, 48, 80, 96, 112, 128, 144, 160, 176>(call, gemm, stream);
}
