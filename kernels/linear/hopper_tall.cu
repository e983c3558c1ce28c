#include "gemm/hopper.cuh"
#include "linear/linear_items.cuh"

void laguna::linear_hopper_tall(const Product& product, const Gemm& gemm, cudaStream_t stream) {
  launch_hopper<false, kHopperTallRows, 64, 128>(product, gemm, product.card, stream);
}
