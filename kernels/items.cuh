// The work of the two tiled kernels. An item is one tile's rows times two blocks of one matrix,
// over its whole depth: with one block, reading the inputs would outrun L2.
#pragma once

#include <type_traits>

#include "operands.cuh"

namespace laguna {

constexpr int kItemBlocks = 2;
constexpr int kItemWarps = kItemBlocks * kStrips;
constexpr int kShortRows = 64, kTallRows = 192;  // the tiles that ops/schedule.py chooses between

struct Item {
  const uint8_t* weights;
  const uint8_t* inputs;
  Half* results;
  int rows;  // 0: no work is left
  int steps, blocks, hot;

  __device__ int step_bytes() const { return hot ? HotCodec::kStepBytes : TailCodec::kStepBytes; }
};

LAGUNA_INLINE int items_per_tile(const Matrices& matrices) {
  return matrices.parts * ceil_div(matrices.live_blocks, kItemBlocks);
}

// Items that share inputs or weights have nearby numbers, so they meet in L2.
//
// Short hot items are bound by memory and tail items by instructions, so three quarters of the hot
// ones are spread among the tail's. The rest come last, where quick items even out the finish.
class ItemList {
 public:
  __device__ ItemList(const Plan& plan, const Product& product)
      : tiles_(plan.tiles),
        first_(plan.marks[product.first_mark].tile),
        last_(plan.marks[product.last_mark].tile),
        first_hot_(min(max(*plan.tail_tiles, first_), last_)) {}

  __device__ int tail_count(const Product& product) const { return (first_hot_ - first_) * items_per_tile(product.tail); }
  __device__ int hot_count(const Product& product) const { return (last_ - first_hot_) * items_per_tile(product.hot); }

  __device__ Item at(const Product& product, int index) const {
    const int tail_items = tail_count(product);
    const unsigned spread = hot_count(product) * 3 / 4;
    const unsigned hot_in_256 = 256 * spread / max(tail_items + int(spread), 1);
    const auto hot_before = [&](int i) { return max(int(i * hot_in_256 / 256), i - tail_items); };
    Item item{};
    item.hot = hot_before(index + 1) > hot_before(index);
    index = item.hot ? hot_before(index) : index - hot_before(index);
    const Matrices matrices = item.hot ? product.hot : product.tail;
    const int per_tile = items_per_tile(matrices), per_part = per_tile / matrices.parts;
    const int number = (item.hot ? first_hot_ : first_) + index / per_tile;
    if (number >= last_) return item;
    const Tile tile = tiles_[number];
    const int part = index % per_tile / per_part, block = index % per_part * kItemBlocks;
    item.weights = block_weights(matrices, item.step_bytes(), tile, part, block);
    item.inputs = part_inputs(product, matrices, tile, part);
    item.results = block_results<Half>(product, matrices, tile, part, block);
    item.rows = tile.rows;
    item.steps = matrices.steps;
    item.blocks = min(kItemBlocks, matrices.live_blocks - block);
    return item;
  }

 private:
  const Tile* tiles_;
  int first_, last_, first_hot_;
};

// Calls `body` with the smallest of the heights that holds `rows`, as a compile-time constant.
template <int kHeight, int... kTaller, class Body>
__device__ __forceinline__ void with_height(int rows, Body body) {
  if constexpr (sizeof...(kTaller) > 0) {
    if (rows > kHeight) return with_height<kTaller...>(rows, body);
  }
  body(std::integral_constant<int, kHeight>{});
}

// The ending that stores by route. `warp` counts the item's strips.
template <int kGroups>
__device__ __forceinline__ void store_results(const StripSums<kGroups>& sums, const Product& product, const Item& item,
                                              int warp, int lane) {
  uint8_t* results = reinterpret_cast<uint8_t*>(item.results + lane_row(lane, 0, 0) * product.result_stride + warp * kStrip + lane / 4 * 4);
  const int rows = item.rows - lane_row(lane, 0, 0);
  const uint32_t row_bytes = product.result_stride * sizeof(Half);
#pragma unroll
  for (int i = 0; i < 2 * kGroups; ++i) {
    const int row = lane_row(0, i / 2, i % 2);
    store_if(row < rows, results + uint64_t(row_bytes) * uint32_t(row), to_halves(lane_results(sums, i / 2, i % 2) * product.headroom));
  }
}

}  // namespace laguna
