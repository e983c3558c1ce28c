// A whole linear layer for a few rows, in one launch. A thread block takes one block of outputs, one share
// of the depth and one tile of rows.
#include "decode/loop.cuh"
#include "decode/splits.cuh"
#include "linear/edges.cuh"
#include "occupancy.cuh"
#include "rotation.cuh"

namespace laguna {
namespace {

// Two thread blocks a multiprocessor do the work. With up to 8 rows there is room for the next kernel's two.
constexpr int resident_for(int groups) { return groups == 1 ? resident_by_card(4, 2) : 2; }

// Waits for the previous kernel, and stages the rows. A batch is some rows of one block. Their rotations hide one
// another's latency, and the next batch's loads.
template <int kBatch, class Loop>
__device__ __forceinline__ void rotate_inputs(const Loop& loop, const Product& product, const Half* suh, int first_row,
                                              int rows, int first_block, int blocks) {
  const int lane = threadIdx.x % kWarp, warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  // A block's batches are counted up to a power of two. A warp then keeps to its rows, and nothing is divided.
  const int row_shift = 32 - __clz((rows - 1) / kBatch), stride = kDecodeWarps >> row_shift;
  const int row = (warp & ((1 << row_shift) - 1)) * kBatch;
  int block = row < rows ? warp >> row_shift : blocks;
  // The last row is repeated, since a branch around its stores would part the batch's rows.
  const auto row_at = [&](int i) { return min(row + i, rows - 1); };
  const auto suh_of = [&](int block) { return load<uint2>(suh + min(block, blocks - 1) * kBlock + 4 * lane); };
  uint2 next[kBatch], next_suh = suh_of(block);
  const auto fetch = [&](int block) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      next[i] = read_inputs(product, first_row + row_at(i), first_block + min(block, blocks - 1), lane);
  };
  pdl_wait();
  if constexpr (kBatch > 1) pdl_release();
  fetch(block);
  const Rotation<false> rotate = Rotation<false>(lane).settle();
#pragma unroll 1
  for (; block < blocks; block += stride) {
    const float4 factors = from_halves(next_suh);
    float4 scaled[kBatch];
    if (product.is_bfloat16)
      unrolled<kBatch>([&](auto i) { scaled[i.value] = from_model(next[i.value], true) * factors; });
    else unrolled<kBatch>([&](auto i) { scaled[i.value] = from_model(next[i.value], false) * factors; });
    if (block + stride < blocks) next_suh = suh_of(block + stride), fetch(block + stride);
    StagedBlock staged[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const RangeScale range(warp_peak(peak_of(scaled[i])));
      staged[i] = {row_at(i), block, true, range.undo, rotate(to_halves(scaled[i] * range.apply))};
    }
    loop.stage(staged);
  }
  __syncthreads();
  // So few inputs are one trip to L2, which the next kernel's loads of weights would delay.
  if constexpr (kBatch == 1) pdl_release();
}

template <int kGroups, RowForms kForms>
__global__ void __launch_bounds__(kDecodeWarps* kWarp, resident_for(kGroups))
    few_rows_kernel(const __grid_constant__ Product product, const __grid_constant__ DecodeRoom room) {
  const Linear& linear = product.linear;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, block = blockIdx.x, split = blockIdx.y;
  const int part_index = linear.part_with(&LinearPart::first_block, block), first = product.split_start(split);
  const LinearPart& part = linear.parts[part_index];
  const int first_row = blockIdx.z * product.tile_rows, rows = min(product.tile_rows, product.rows - first_row);
  const int squares = product.split_start(split + 1) - first;
  DecodeLoop<kGroups, kForms> loop({linear.weights_at(part, block, first), part.codec, part.step_bytes, squares, rows},
                                   room);
  const Half* suh = linear.suh + (part_index * linear.input_blocks + first) * kBlock;
#pragma unroll 1
  for (int line = threadIdx.x; line < 2 * squares; line += blockDim.x) prefetch_line(suh + 64 * line);
  if (warp == 0) OutputBlock::prefetch(linear, block, lane);
  if (kGroups == 1 && (rows == 1 || rows * squares <= kDecodeWarps))
    rotate_inputs<1>(loop, product, suh, first_row, rows, first, squares);
  else rotate_inputs<4>(loop, product, suh, first_row, rows, first, squares);
  loop.multiply(0, squares);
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

template <int kGroups, RowForms kForms>
void launch_few_rows(const Product& product, cudaStream_t stream) {
  static_assert(kDecodeWarps == kGroupRows, "a warp finishes one row of each group");
  DecodeNeeds needs{product.tile_rows, product.most_split_blocks(), DecodeLoop<kGroups, kForms>::kBlockBytes};
  for (const LinearPart& part : product.linear.parts) needs.step_bytes = std::max(needs.step_bytes, part.step_bytes);
  const int resident = product.card.is_small() ? 2 : resident_for(kGroups);
  const auto budget = [&](int blocks) { return product.card.shared_bytes / blocks - kReservedBytes; };
  // Against limbs a high rate waits for memory, and rings of two squares are worth more than a fourth thread block.
  const DecodeRoom deep(needs, product.card.shared_bytes);
  const bool goes_deep = kForms == RowForms::kLimbs && deep.bytes <= budget(std::min(resident, 3));
  const DecodeRoom room = goes_deep ? deep : DecodeRoom(needs, budget(resident));
  launch(few_rows_kernel<kGroups, kForms>,
         {dim3(product.linear.blocks, product.splits, product.tiles()), kDecodeWarps * kWarp,
          shared_request(product.card, room.bytes, resident)},
         stream, product, room);
}

}  // namespace

void multiply_few_rows(const Product& product, cudaStream_t stream) {
  if (product.tile_rows <= kLimbRows)
    launch_few_rows<1, (LinearCodecs::kCount > 0 ? RowForms::kLimbs : RowForms::kHalves)>(product, stream);
  else if (product.tile_rows <= kGroupRows) launch_few_rows<1, RowForms::kHalves>(product, stream);
  else launch_few_rows<2, RowForms::kHalves>(product, stream);
}

}  // namespace laguna
