// A whole linear layer for a few rows, in one launch. A thread block takes one block of outputs, one share
// of the depth and one tile of rows.
#include "decode/loop.cuh"
#include "decode/splits.cuh"
#include "linear/edges.cuh"

namespace laguna {
namespace {

// Two thread blocks a multiprocessor do the work. With up to 8 rows there is room for the next kernel's two.
template <class Multiplier>
__global__ void __launch_bounds__(kDecodeWarps* kWarp, Multiplier::kRows <= kGroupRows ? 4 : 2)
    few_rows_kernel(const __grid_constant__ Product product, const __grid_constant__ DecodeRoom room) {
  constexpr int kGroups = ceil_div(Multiplier::kRows, kGroupRows);
  const Linear& linear = product.linear;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, block = blockIdx.x, split = blockIdx.y;
  const int part_index = linear.part_with(&LinearPart::first_block, block), first = product.split_start(split);
  const LinearPart& part = linear.parts[part_index];
  const int first_row = blockIdx.z * product.tile_rows, rows = min(product.tile_rows, product.rows - first_row);
  const DecodeTask task{linear.weights_at(part, block, first),
                        linear.suh + (part_index * linear.input_blocks + first) * kBlock,
                        part.codec,
                        part.step_bytes,
                        product.split_start(split + 1) - first,
                        rows};
  DecodeLoop<Multiplier> loop(task, room);
  if (warp == 0) OutputBlock::prefetch(linear, block, lane);
  pdl_wait();
  pdl_release();
  loop.rotate_inputs(
      [&](int row, int input_block) { return read_inputs(product, first_row + row, first + input_block, lane); },
      product.is_bfloat16);
  loop.multiply();
  if (warp >= rows) return;

  const OutputBlock output(linear, block, lane);
  const auto row_at = [&](int turn) { return warp + turn * kDecodeWarps; };
  float4 totals[kGroups];
#pragma unroll
  for (int turn = 0; turn < kGroups; ++turn) totals[turn] = loop.row_sums(min(row_at(turn), rows - 1));
  if (product.splits > 1) {
    const int unit = blockIdx.z * linear.blocks + block;
    const SplitSums sums{
        reinterpret_cast<float4*>(product.partials) + unit * product.tile_rows * product.splits * kWarp,
        product.arrivals + unit * kDecodeWarps, split, product.splits};
#pragma unroll
    for (int turn = 0; turn < kGroups; ++turn) {
      if (row_at(turn) < rows) sums.leave(row_at(turn), totals[turn]);
    }
    if (!sums.is_last()) return;
    sums.add(totals, warp, rows);
  }
#pragma unroll
  for (int turn = 0; turn < kGroups; ++turn) {
    const float4 rotated = rotate_exactly(totals[turn], lane) * (part.multiplier * kRotationPairGain);
    if (row_at(turn) < rows) output.write(product, first_row + row_at(turn), rotated);
  }
}

}  // namespace

void multiply_few_rows(const Product& product, cudaStream_t stream) {
  static_assert(kDecodeWarps == kGroupRows, "a warp finishes one row of each group");
  int step_bytes = 0;
  for (const LinearPart& part : product.linear.parts) step_bytes = std::max(step_bytes, part.step_bytes);
  const DecodeRoom room(product.tile_rows, product.most_split_blocks(), step_bytes);
  auto kernel = product.tile_rows <= kGroupRows ? few_rows_kernel<HalfRows<1>> : few_rows_kernel<HalfRows<2>>;
  if constexpr (LinearCodecs::kCount > 0) kernel = product.in_limbs ? few_rows_kernel<LimbRows> : kernel;
  launch(kernel, {dim3(product.linear.blocks, product.splits, product.tiles()), kDecodeWarps * kWarp, room.bytes},
         stream, product, room);
}

}  // namespace laguna
