#include "gemm/hopper.cuh"
#include "linear/linear_items.cuh"

void laguna::linear_hopper_short(const Product& product, const Gemm& gemm, cudaStream_t stream) {
  launch_hopper<false, kHopperShortRows, 32>(product, gemm, product.card, stream);
}
