#include "gemm/tiled.cuh"
#include "linear/linear_items.cuh"

void laguna::linear_tiled_short(const Product& product, const Gemm& gemm, cudaStream_t stream) {
  const int height = product.tile_rows <= 32 ? 32 : kShortRows;
  launch_tiled<false, kShortRows, 32>(product, gemm, product.items(), height, product.card, stream);
}
