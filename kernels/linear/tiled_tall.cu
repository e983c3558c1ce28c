#include "gemm/tiled.cuh"
#include "linear/linear_items.cuh"

void laguna::linear_tiled_tall(const Product& product, const Gemm& gemm, cudaStream_t stream) {
  launch_tiled<false, kLinearTallRows>(product, gemm, product.items(), kLinearTallRows, product.card, stream);
}
