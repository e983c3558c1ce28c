#include "gemm/tiled.cuh"

void laguna::tiled_tall(const Call& call, const Gemm& gemm, cudaStream_t stream) {
  launch_tall<false, 48, 80, 96, 112, 128>(call, gemm, stream);
}
