#include "gemm/tiled.cuh"

void laguna::tiled_int8(const Call& call, const Gemm& gemm, cudaStream_t stream) {
  launch_tall<true, 48, 96, 128>(call, gemm, stream);
}
