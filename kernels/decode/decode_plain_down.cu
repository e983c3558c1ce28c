#include "decode/experts.cuh"

void laguna::decode_plain_down(const Call& call, const Gemm& gate_up, const Gemm& down, cudaStream_t stream) {
  launch_experts<true, true>(call, gate_up, down, stream);
}
