#include "gemm/stream.cuh"

void laguna::stream_gate_up(const Call& call, const Gemm& gemm, cudaStream_t stream) {
  launch_stream<AddToProjection, 2>(call, gemm, stream);
}
