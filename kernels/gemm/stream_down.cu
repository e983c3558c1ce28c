#include "gemm/stream.cuh"

void laguna::stream_down(const Call& call, const Gemm& gemm, cudaStream_t stream) {
  launch_stream<AddToOutput, 2>(call, gemm, stream);
}
