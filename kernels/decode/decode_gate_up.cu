#include "decode/experts.cuh"

void laguna::decode_gate_up(const Call& call, const Gemm& gate_up, const Gemm& down, cudaStream_t stream) {
  launch_experts<false>(call, gate_up, down, stream);
}
