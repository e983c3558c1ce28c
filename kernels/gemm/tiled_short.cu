#include "gemm/tiled.cuh"

void laguna::tiled_short(const Call& call, const Gemm& gemm, cudaStream_t stream) {
  launch_tiled<false, kShortRows, 16, 32, 48>(call, gemm, stream);
}

// Short tiles are bound by decoding, so they shrink until a multiprocessor holds two thread blocks.
// Registers allow just one with a tall tile, whose 192 sums a thread hide any latency.
int laguna::portable_tile_rows(int wanted, const Card& card) {
  if (wanted > kShortRows) {
    int rows = kIsForSmallCard || card.is_small() ? kSmallTallRows : kTallRows;
    // From 128 up, the tall kernels have every second group's height.
    while (rows > 128 && !RingShape{rows, 3}.fits(1, card)) rows -= 2 * kGroupRows;
    return rows;
  }
  for (int rows : {kShortRows, 48, 32}) {
    if (RingShape{rows, 3}.fits(2, card)) return rows;
  }
  return kShortRows;
}
