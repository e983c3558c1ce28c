#include "gemm/stream.cuh"

void laguna::stream_small_gate_up(const Call& call, const Gemm& gemm, cudaStream_t stream) {
  launch_stream<AddToProjection, 1>(call, gemm, stream);
}
