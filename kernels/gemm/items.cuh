// The work of the two tiled kernels. An item is one tile's rows times two blocks of one matrix: with one
// block, reading the inputs would outrun L2. An expert's item takes the whole depth, and a linear's a share.
//
// Giving one decoded operand to twice the rows would double that reading again, so no tile is taller than 192.
#pragma once

#include <type_traits>

#include "codecs/codebook_pair.cuh"
#include "gemm/parts.cuh"

namespace laguna {

constexpr int kItemBlocks = 2;
constexpr int kItemWarps = kItemBlocks * kStrips;

struct Item {
  const uint8_t* weights;
  const uint8_t* inputs;
  Half* results;
  int rows;    // 0: no work is left
  int blocks;  // 0: this matrix is smaller than the largest, and lacks the item
  int steps, step_bytes, codec, result_step;
  int first, input_block;
  int block_bytes;  // from one block's weights to the next one's
  bool int8, has_excess;

  __device__ Format format() const { return int8 ? Format::kInt8 : Format::kHalf; }
};

LAGUNA_INLINE int items_per_tile(const Matrices& matrices) {
  return matrices.parts * ceil_div(matrices.blocks, kItemBlocks);
}

// Items that share inputs or weights have nearby numbers, so they meet in L2.
//
// Short hot items are bound by memory and tail items by instructions, so three quarters of the hot
// ones are spread among the tail's. The rest come last, where quick items even out the finish.
class ItemList {
 public:
  __device__ ItemList(const Plan& plan, const Gemm& gemm)
      : first_(plan.chunk_starts[gemm.first_chunk].tile),
        last_(plan.chunk_starts[gemm.end_chunk].tile),
        first_hot_(min(max(plan.class_starts[kHotTiles], first_), last_)) {}

  __device__ int tail_count(const Gemm& gemm) const { return (first_hot_ - first_) * items_per_tile(gemm.tail); }
  __device__ int hot_count(const Gemm& gemm) const { return (last_ - first_hot_) * items_per_tile(gemm.hot); }
  __device__ int count(const Gemm& gemm) const { return tail_count(gemm) + hot_count(gemm); }

  __device__ __forceinline__ Item at(const Plan& plan, const Gemm& gemm, int index) const {
    Item item{};
    if (index >= count(gemm)) return item;
    const int tail_items = tail_count(gemm);
    const unsigned spread = hot_count(gemm) * 3 / 4;
    const unsigned hot_in_256 = 256 * spread / max(tail_items + int(spread), 1);
    const auto hot_before = [&](int i) { return max(int(i * hot_in_256 / 256), i - tail_items); };
    const bool hot = hot_before(index + 1) > hot_before(index);
    index = hot ? hot_before(index) : index - hot_before(index);
    const Matrices& matrices = hot ? gemm.hot : gemm.tail;
    const int per_part = ceil_div(matrices.blocks, kItemBlocks), matrix = index / per_part;
    const Tile tile = plan.tiles[(hot ? first_hot_ : first_) + matrix / matrices.parts];
    const Part part(gemm, hot, tile.slot, matrix % matrices.parts);
    const int block = index % per_part * kItemBlocks;
    item.weights = part.block_weights(block);
    item.inputs = part.inputs(gemm, tile);
    item.results = part.block_results<Half>(gemm, tile, block);
    item.rows = tile.rows;
    item.blocks = max(0, min(kItemBlocks, part.blocks - block));
    item.steps = part.steps, item.step_bytes = part.step_bytes, item.codec = part.codec,
    item.result_step = part.result_step;
    item.first = tile.first, item.input_block = part.input_block, item.block_bytes = part.steps * part.step_bytes;
    item.int8 = LinearCodecs::has(part.codec) && tile.kind == TileKind::kTailInt8;
    item.has_excess = LinearCodecs::has(part.codec) && !item.int8;
    return item;
  }

 private:
  int first_, last_, first_hot_;
};

// The kernels take their items from any `work` that has this function.
__device__ __forceinline__ ItemList items_of(const Plan& plan, const Gemm& gemm) { return {plan, gemm}; }

// What a linear codebook's excess adds to each of a row's results, as stored. The order of the sum
// does not depend on the batch.
__device__ __forceinline__ float row_excess(const Gemm& gemm, const Item& item, int row) {
  const float* blocks =
      gemm.input_sums + int64_t(input_row(gemm, item.first + row)) * gemm.input_blocks + item.input_block;
  // A gathered row has its whole sum in its first block's place.
  const int count = gemm.input_rows ? 1 : item.steps / kBlockSteps;
  float sum = 0;
#pragma unroll 8
  for (int block = 0; block < count; ++block) sum += blocks[block];
  float excess = 0;
  TailCodecs::with_codec(item.codec, [&](auto entry) {
    using Codec = typename decltype(entry)::Codec;
    if constexpr (Codec::kLinear) excess = Codec::Codebook::kHalfExcess * Codec::Codebook::kHalfGain;
  });
  return sum * (excess * gemm.headroom);
}

// A codec, and the format of the inputs that it meets.
template <class CodecType, bool kInt8>
struct Operands {
  using Codec = CodecType;
  static constexpr Format kFormat = kInt8 ? Format::kInt8 : Format::kHalf;
  static constexpr int kRowBytes = step_row_bytes(kFormat);
  static constexpr int kDepths = kRowBytes / 32;  // MMAs along a step

  template <int kFragment, int kDepth, bool kShares = false>
  __device__ static void decode(const Codec& codec, uint32_t (&operand)[4]) {
    if constexpr (kInt8) codec.template decode_int8<kFragment, kDepth>(operand);
    else codec.template decode<kFragment, kDepth, kShares>(operand);
  }
};

// Calls `body` with the smallest of the heights that holds `rows`, as a compile-time constant.
template <int kHeight, int... kTaller, class Body>
__device__ __forceinline__ void with_height(int rows, Body body) {
  if constexpr (sizeof...(kTaller) > 0) {
    if (rows > kHeight) return with_height<kTaller...>(rows, body);
  }
  body(std::integral_constant<int, kHeight>{});
}

// Calls `body` with zeroed sums, [fragment][group of 8 rows][MMA accumulator], as high as the item needs.
template <bool kMayBeInt8, int... kHeights, class Body>
__device__ __forceinline__ void with_sums(const Item& item, Body body) {
  with_height<kHeights...>(item.rows, [&](auto height) LAGUNA_INLINED {
    if constexpr (kMayBeInt8) {
      if (item.int8) {
        int sums[2][height.value / kGroupRows][4] = {};
        return body(sums);
      }
    }
    float sums[2][height.value / kGroupRows][4] = {};
    body(sums);
  });
}

// Calls `body` with the Operands of a codec, for sums of that type.
template <class Sum, class Body>
__device__ __forceinline__ void with_operands(int codec, Body body) {
  constexpr bool kInt8 = std::is_same_v<Sum, int>;
  std::conditional_t<kInt8, LinearCodecs, AllCodecs>::with_codec(
      codec, [&](auto entry) LAGUNA_INLINED { body(Operands<typename decltype(entry)::Codec, kInt8>{}); });
}

// The epilogue, which stores by route. A lane holds four consecutive results of rows 2 * quarter and the
// next, in each group. `warp` counts the item's strips. All codecs share it, which halves the time to compile.
template <class Sum, int kGroups>
__device__ __forceinline__ void store_results(const Sum (&sums)[2][kGroups][4], const Gemm& gemm, const Item& item,
                                              const float* excesses, float headroom, int warp, int lane) {
  constexpr bool kMayHaveExcess = LinearCodecs::kCount > 0 && std::is_same_v<Sum, float>;
  const int first_row = lane % 4 * 2, rows = item.rows - first_row;
  Half* results = item.results + first_row * gemm.result_stride + warp / kStrips * item.result_step * kBlock +
                  warp % kStrips * kStrip + lane / 4 * 4;
  const uint32_t row_bytes = gemm.result_stride * sizeof(Half);
  const bool has_excess = kMayHaveExcess && item.has_excess;
  const bool in_pairs = AllCodecs::weights_a_word(item.codec) == 2;
  const float gain = has_excess ? headroom * (in_pairs ? codebook_pair::Codebook::kHalfGain : kLinearGain) : headroom;
  unrolled<kGroups>([&](auto group) LAGUNA_INLINED {
    constexpr int kGroup = group.value;
    const float2 excess = has_excess ? load<float2>(excesses + first_row + kGroup * kGroupRows) : float2{};
    unrolled<2>([&](auto odd) LAGUNA_INLINED {
      const float4 values{float(sums[0][kGroup][odd.value]), float(sums[0][kGroup][2 + odd.value]),
                          float(sums[1][kGroup][odd.value]), float(sums[1][kGroup][2 + odd.value])};
      const float less = odd.value ? -excess.y : -excess.x;
      store_row<kGroup * kGroupRows + odd.value>(results, row_bytes, rows,
                                                 to_halves(multiply_add(values, gain, {less, less, less, less})));
    });
  });
}

}  // namespace laguna
