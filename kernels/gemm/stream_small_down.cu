#include "gemm/stream.cuh"

void laguna::stream_small_down(const Call& call, const Gemm& gemm, cudaStream_t stream) {
  launch_stream<AddToOutput, 1>(call, gemm, stream);
}
