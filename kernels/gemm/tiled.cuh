// The GEMM for large batches, on any card from sm_80. A thread block takes one item; each
// of its warps decodes one strip, once for all of the tile's rows.
#pragma once

#include <algorithm>

#include "gemm/items.cuh"
#include "occupancy.cuh"

namespace laguna {
namespace {

constexpr int kThreads = kItemWarps * kWarp;

// Shared memory holds the stages, then where each row starts and its excess, and then the item.
struct RingShape {
  int rows, stages;

  LAGUNA_INLINE int stage_bytes() const {
    return rows * step_row_bytes(Format::kHalf) + kItemBlocks * AllCodecs::kMaxStepBytes;
  }
  LAGUNA_INLINE int ring_bytes() const { return stages * stage_bytes(); }
  LAGUNA_INLINE int bytes() const { return ring_bytes() + rows * int(sizeof(uint32_t) + sizeof(float)) + sizeof(Item); }
  bool fits(int blocks, const Card& card) const { return blocks * (bytes() + kReservedBytes) <= card.shared_bytes; }
};

template <int kMaxBytes>
__device__ __forceinline__ void copy_together(uint8_t* target, const uint8_t* source, int bytes, int thread,
                                              int threads) {
#pragma unroll
  for (int first = 0; first < kMaxBytes; first += kChunkBytes * threads) {
    const int offset = first + kChunkBytes * thread;
    if (offset < bytes) copy_async(target + offset, source + offset);
  }
}

template <Format kFormat, int kRows>
__device__ __forceinline__ void gather_together(uint8_t* target, const uint8_t* source, const uint32_t* row_chunks,
                                                int rows) {
  constexpr int kRowThreads = step_row_bytes(kFormat) / kChunkBytes, kTurnRows = kThreads / kRowThreads;
  const int row = threadIdx.x / kRowThreads, byte = threadIdx.x % kRowThreads * kChunkBytes;
#pragma unroll
  for (int first = 0; first < kRows; first += kTurnRows) {
    if (first + row >= rows) continue;
    copy_async(target + first * step_row_bytes(kFormat) + swizzled(kFormat, row, byte),
               source + byte + uint64_t(row_chunks[first + row]) * kChunkBytes);
  }
}

template <class Ops>
struct Fragments {
  uint32_t operands[2][4];

  template <int kDepth>
  __device__ __forceinline__ Fragments(const typename Ops::Codec& codec, std::integral_constant<int, kDepth>) {
    Ops::template decode<0, kDepth>(codec, operands[0]);
    Ops::template decode<1, kDepth>(codec, operands[1]);
  }
};

template <class Ops, class Sum, int kGroups>
__device__ __forceinline__ void multiply_rows(Sum (&sums)[2][kGroups][4], const Fragments<Ops>& fragments,
                                              const uint8_t* inputs, int depth, int lane) {
  const int offset = swizzled(Ops::kFormat, lane / 16 * kGroupRows + lane % 8, 32 * depth + 2 * (lane & 8));
  unrolled<kGroups / 2>([&](auto pair) LAGUNA_INLINED {
    constexpr int kGroup = 2 * pair.value;
    uint32_t b[4];
    load_matrices(b, inputs + kGroup * kGroupRows * Ops::kRowBytes + offset);
    mma(sums[0][kGroup], fragments.operands[0], b[0], b[1]);
    mma(sums[1][kGroup], fragments.operands[1], b[0], b[1]);
    mma(sums[0][kGroup + 1], fragments.operands[0], b[2], b[3]);
    mma(sums[1][kGroup + 1], fragments.operands[1], b[2], b[3]);
  });
}

template <class Ops, int kMaxRows, bool kMayGather, class Sum, int kGroups>
__device__ __forceinline__ void multiply_steps(Sum (&sums)[2][kGroups][4], const Gemm& gemm, const Item& item,
                                               const RingShape& shape) {
  constexpr int kRows = kGroups * kGroupRows;
  using Codec = typename Ops::Codec;
  constexpr int kBlockThreads = kThreads / kItemBlocks, kInputBytes = kRows * Ops::kRowBytes;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, block = threadIdx.x / kBlockThreads;
  const int block_step_bytes = block < item.blocks ? Codec::kStepBytes : 0;
  const bool deep = kMaxRows <= kShortRows && shape.stages > 3;
  const uint32_t* row_chunks = reinterpret_cast<const uint32_t*>(shared_memory() + shape.ring_bytes());
  const uint8_t* weights = item.weights + block * item.block_bytes;
  const auto after = [&](int stage) {
    return stage + shape.stage_bytes() == shape.ring_bytes() ? 0 : stage + shape.stage_bytes();
  };
  const auto start_copy = [&](int step, int stage) {
    if (step < item.steps) {
      uint8_t* target = shared_memory() + stage;
      const int input_bytes = item.rows * Ops::kRowBytes;
      if (kMayGather && gemm.input_rows)
        gather_together<Ops::kFormat, kRows>(target, item.inputs + step * Ops::kRowBytes, row_chunks, item.rows);
      else copy_together<kInputBytes>(target, item.inputs + step * input_bytes, input_bytes, threadIdx.x, kThreads);
      copy_together<Codec::kStepBytes>(target + kInputBytes + block * Codec::kStepBytes,
                                       weights + step * Codec::kStepBytes, block_step_bytes,
                                       threadIdx.x % kBlockThreads, kBlockThreads);
    }
    commit_copies();
  };
  const auto strip_at = [&](int stage) {
    return Codec(shared_memory() + stage + kInputBytes + warp * Codec::kStripBytes, lane);
  };

  const int ahead = deep ? 3 : 2;
  int stage = 0, free_stage = 0;
#pragma unroll 1
  for (int step = 0; step < ahead; ++step, free_stage += shape.stage_bytes()) start_copy(step, free_stage);
  if (deep) await_copies<2>();
  else await_copies<1>();
  __syncthreads();

  // Decoding runs one MMA's depth ahead, so that the MMAs go on across the barrier. Past the last step,
  // and in the warps of an absent block, it reads stale bytes whose results are never stored.
  Codec codec = strip_at(0);
  Fragments<Ops> fragments(codec, std::integral_constant<int, 0>{});
#pragma unroll 1
  for (int step = 0; step < item.steps; ++step, free_stage = stage, stage = after(stage)) {
    unrolled<Ops::kDepths>([&](auto depth) LAGUNA_INLINED {
      if constexpr (depth.value == Ops::kDepths - 1) {
        if (deep) await_copies<1>();
        else await_copies<0>();
        __syncthreads();
        codec = strip_at(after(stage));
        start_copy(step + ahead, free_stage);
      }
      const Fragments<Ops> next(codec, std::integral_constant<int, (depth.value + 1) % Ops::kDepths>{});
      multiply_rows(sums, fragments, shared_memory() + stage, depth.value, lane);
      fragments = next;
    });
  }
}

template <class Work, bool kMayBeInt8, int kMaxRows, int... kHeights>
__global__ void __launch_bounds__(kThreads, kMaxRows <= kShortRows ? 2 : 1)
    tiled_kernel(const __grid_constant__ Work work, const __grid_constant__ Gemm gemm,
                 const __grid_constant__ RingShape shape) {
  await_plan(gemm);
  const Item item = items_of(work, gemm).at(work, gemm, blockIdx.x);
  if (item.blocks == 0) return pdl_wait();
  uint32_t* row_chunks = reinterpret_cast<uint32_t*>(shared_memory() + shape.ring_bytes());
  float* excesses = reinterpret_cast<float*>(row_chunks + shape.rows);
  const int row = threadIdx.x, warp = threadIdx.x / kWarp;
  // The epilogue reads this copy, since the loop has no registers to spare for the item.
  Item& parked = *reinterpret_cast<Item*>(excesses + shape.rows);
  if (row == 0) parked = item;
  if (gemm.input_rows && row < item.rows) row_chunks[row] = gathered_chunk(gemm, gemm.input_rows, item.first + row);
  pdl_wait();
  if (item.has_excess && row < item.rows) excesses[row] = row_excess(gemm, item, row);
  if (gemm.input_rows) __syncthreads();
  with_sums<kMayBeInt8, kHeights..., kMaxRows>(item, [&](auto& sums) LAGUNA_INLINED {
    using Sum = std::remove_reference_t<decltype(sums[0][0][0])>;
    with_operands<Sum>(item.codec, [&](auto operands) LAGUNA_INLINED {
      multiply_steps<decltype(operands), kMaxRows, std::is_same_v<Work, Plan>>(sums, gemm, item, shape);
    });
    if (warp / kStrips < parked.blocks)
      store_results(sums, gemm, parked, excesses, gemm.headroom, warp, threadIdx.x % kWarp);
  });
}

// `tile_rows` is one of the heights.
template <bool kMayBeInt8, int kMaxRows, int... kHeights, class Work>
void launch_tiled(const Work& work, const Gemm& gemm, int items, int tile_rows, const Card& card, cudaStream_t stream) {
  RingShape shape{tile_rows, 4};
  if (kMaxRows > kShortRows || !shape.fits(2, card)) shape.stages = 3;
  launch(tiled_kernel<Work, kMayBeInt8, kMaxRows, kHeights...>,
         {dim3(items), kThreads, shared_request(card, shape.bytes(), 2)}, stream, work, gemm, shape);
}

template <bool kMayBeInt8, int... kHeights>
void launch_tiled(const Call& call, const Gemm& gemm, cudaStream_t stream) {
  const int positions = gemm.end_chunk - gemm.first_chunk > 1 ? call.routes : call.chunk_capacity();
  const int items = call.most_tiles(positions) * max(items_per_tile(gemm.hot), items_per_tile(gemm.tail));
  launch_tiled<kMayBeInt8, kHeights...>(call.plan, gemm, items, call.tile_rows, call.card, stream);
}

// The tallest tiles would spill registers on a small card, whose slower tensor cores gain little from them.
template <bool kMayBeInt8, int... kHeights>
void launch_tall(const Call& call, const Gemm& gemm, cudaStream_t stream) {
  if constexpr (kIsForSmallCard) launch_tiled<kMayBeInt8, kSmallTallRows, kHeights...>(call, gemm, stream);
  else launch_tiled<kMayBeInt8, kTallRows, kHeights..., kSmallTallRows, 160, 176>(call, gemm, stream);
}

}  // namespace
}  // namespace laguna
