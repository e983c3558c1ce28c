// The GEMM for large batches on Hopper.
//
// A producer warpgroup draws items from a work counter and fills a ring: weights and tiles of inputs
// by bulk copies, gathered rows by cp.async. Two consumer warpgroups take one block of the item each,
// and decode the next weights into registers while the tensor cores multiply the last ones.
#pragma once

#include <algorithm>
#include <platform/hopper.cuh>

#include "gemm/items.cuh"

namespace laguna {
namespace {

constexpr int kWarpgroup = kStrips * kWarp;
constexpr int kThreads = (kItemBlocks + 1) * kWarpgroup;
constexpr int kGatherThreads = kWarpgroup - kWarp;
constexpr int kSwizzleAlignment = 1024;
constexpr int kMultiprocessorBytes = 228 << 10;

// Short tiles are bound by decoding, which needs more warps; tall ones need the registers.
template <int kMaxRows>
constexpr int kResidentBlocks = kMaxRows <= kShortRows ? 2 : 1;

template <int kMaxRows>
struct Ring {
  // Short tiles are bound by the instructions issued, so two steps share the cost of a stage.
  // Tall ones would gain 2%, and take twice as long to compile.
  static constexpr int kSteps = kMaxRows <= kShortRows ? 2 : 1;

  struct alignas(kSwizzleAlignment) Stage {
    uint8_t inputs[kSteps][kMaxRows * step_row_bytes(Format::kHalf)];
    uint8_t weights[kItemBlocks][kSteps * AllCodecs::kMaxStepBytes];
  };

  // The ring holds three items at most, so the producers are never this many ahead.
  static constexpr int kItems = 6;
  static constexpr int kOtherBytes = kReservedBytes + 3 * kSwizzleAlignment + kItems * kMaxRows * sizeof(float);
  static constexpr int kStages = std::min<int>(
      3 * kBlockSteps / kSteps, (kMultiprocessorBytes / kResidentBlocks<kMaxRows> - kOtherBytes) / sizeof(Stage));

  Stage stages[kStages];
  Barrier filled[kStages], emptied[kStages], excesses_found[kItems];
  Item items[kItems];
  float excesses[kItems][kMaxRows];
};

template <int kCount>
struct Cursor {
  int index = 0, parity = 0;

  __device__ void advance() {
    if (++index == kCount) index = 0, parity ^= 1;
  }
};

template <int kMaxRows>
using StageCursor = Cursor<Ring<kMaxRows>::kStages>;
template <int kMaxRows>
using ItemCursor = Cursor<Ring<kMaxRows>::kItems>;

// Otherwise all that follows from the thread's number is computed ahead of the item loop, and holds registers.
__device__ __forceinline__ uint32_t fresh_thread() {
  uint32_t thread = threadIdx.x;
  pin(thread);
  return thread;
}

// The next item with work in it, or the end. One thread calls it.
template <class Work>
__device__ __forceinline__ Item draw_item(const Work& work, const Gemm& gemm, bool is_first) {
  const auto items = items_of(work, gemm);
  // If the last wave would leave half of the thread blocks idle, its items go out a block at a time.
  const int count = items.count(gemm), last_wave = count % gridDim.x;
  const int first_halved = 2 * last_wave <= gridDim.x ? count - last_wave : count;
  for (;; is_first = false) {
    if (!is_first) pdl_wait();  // an earlier kernel clears the counter
    const int index = is_first ? blockIdx.x : gridDim.x + atomicAdd(gemm.work_counter, 1), half = index - first_halved;
    Item item = items.at(work, gemm, half < 0 ? index : first_halved + half / 2);
    if (half >= 0) {
      item.weights += half % 2 * item.block_bytes;
      item.results += half % 2 * item.result_step * kBlock;
      item.blocks = half % 2 < item.blocks;
    }
    if (item.rows == 0 || item.blocks > 0) return item;
  }
}

// The first producer warp draws the items, and issues the bulk copies.
template <bool kMayBeInt8, int kMaxRows, class Work>
__device__ __forceinline__ void copy_in_bulk(Ring<kMaxRows>& ring, const Work& work, const Gemm& gemm) {
  constexpr int kSteps = Ring<kMaxRows>::kSteps;
  StageCursor<kMaxRows> cursor;
  ItemCursor<kMaxRows> turn;
  for (bool is_first = true;; is_first = false, turn.advance()) {
    if (elect_one()) ring.items[turn.index] = draw_item(work, gemm, is_first);
    sync_warpgroup();
    pdl_wait();
    const Item item = ring.items[turn.index];
    if (item.rows == 0) break;
    const int input_bytes =
        gemm.input_rows ? 0 : item.rows * step_row_bytes(kMayBeInt8 ? item.format() : Format::kHalf);
    const int bytes = kSteps * item.step_bytes, second = item.blocks > 1 ? item.block_bytes : 0;
    const int total = kSteps * input_bytes + item.blocks * bytes;
    const uint8_t *weights = item.weights, *inputs = item.inputs;
#pragma unroll 1
    for (int left = item.steps; left > 0;
         left -= kSteps, cursor.advance(), weights += bytes, inputs += kSteps * input_bytes) {
      auto& stage = ring.stages[cursor.index];
      Barrier& filled = ring.filled[cursor.index];
      ring.emptied[cursor.index].await(cursor.parity ^ 1);
      if (!elect_one()) continue;
      filled.arrive_expecting(total);
      copy_bulk(stage.weights[0], weights, bytes, filled);
      if (second > 0) copy_bulk(stage.weights[1], weights + second, bytes, filled);
      if (input_bytes == 0) continue;
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        copy_bulk(stage.inputs[step], inputs + step * input_bytes, input_bytes, filled);
    }
  }
  ring.emptied[cursor.index].await(cursor.parity ^ 1);
  if (elect_one()) ring.filled[cursor.index].arrive();
}

// Four threads copy a row, 64 bytes at a time. A thread keeps its rows' addresses in registers, because
// one that is computed for each copy must wait until the copy before has read its own.
template <Format kFormat, int kMaxRows>
__device__ __forceinline__ void gather_rows(Ring<kMaxRows>& ring, StageCursor<kMaxRows>& cursor, const Gemm& gemm,
                                            const Item& item, unsigned thread) {
  constexpr int kRowThreads = 4, kTurnRows = kGatherThreads / kRowThreads, kTurns = ceil_div(kMaxRows, kTurnRows);
  constexpr int kSteps = Ring<kMaxRows>::kSteps, kRowBytes = step_row_bytes(kFormat),
                kCopyBytes = kRowThreads * kChunkBytes;
  const int row = thread / kRowThreads, byte = thread % kRowThreads * kChunkBytes, rows_left = item.rows - row;
  const uint8_t* sources[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    sources[turn] =
        item.inputs + byte +
        uint64_t(gathered_chunk(gemm, gemm.input_rows, item.first + min(row + turn * kTurnRows, item.rows - 1))) *
            kChunkBytes;
  }
#pragma unroll 1
  for (int left = item.steps; left > 0; left -= kSteps, cursor.advance()) {
    ring.emptied[cursor.index].await(cursor.parity ^ 1);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (turn * kTurnRows >= rows_left) break;
#pragma unroll
      for (int done = 0; done < kSteps * kRowBytes; done += kCopyBytes) {
        uint8_t* rows = ring.stages[cursor.index].inputs[done / kRowBytes] + turn * kTurnRows * kRowBytes;
        copy_async(rows + swizzled(kFormat, row, byte + done % kRowBytes), sources[turn] + done);
      }
    }
    ring.filled[cursor.index].arrive_after_copies();
#pragma unroll
    for (const uint8_t*& source : sources) source += kSteps * kRowBytes;
  }
}

// The other producer warps gather the rows, and find their excesses.
template <bool kMayBeInt8, int kMaxRows>
__device__ __forceinline__ void copy_by_rows(Ring<kMaxRows>& ring, const Gemm& gemm) {
  StageCursor<kMaxRows> cursor;
  for (ItemCursor<kMaxRows> turn;; turn.advance()) {
    sync_warpgroup();
    pdl_wait();
    const Item& item = ring.items[turn.index];
    if (item.rows == 0) break;
    const unsigned thread = fresh_thread() % kWarpgroup - kWarp;
    if constexpr (LinearCodecs::kCount > 0) {
#pragma unroll 1
      for (int row = thread; item.has_excess && row < item.rows; row += kGatherThreads)
        ring.excesses[turn.index][row] = row_excess(gemm, item, row);
      ring.excesses_found[turn.index].arrive();
    }
    if (gemm.input_rows && kMayBeInt8 && item.int8) gather_rows<Format::kInt8>(ring, cursor, gemm, item, thread);
    else if (gemm.input_rows) gather_rows<Format::kHalf>(ring, cursor, gemm, item, thread);
  }
  if (!gemm.input_rows) return;
  ring.emptied[cursor.index].await(cursor.parity ^ 1);
  ring.filled[cursor.index].arrive();
}

template <class Sum, int kGroups>
__device__ __forceinline__ void pin_sums(Sum (&sums)[2][kGroups][4]) {
  unrolled<2 * kGroups>([&](auto i) LAGUNA_INLINED { pin(sums[i.value / kGroups][i.value % kGroups]); });
}

// Each batch of MMAs makes the warpgroup's four warps meet, which short tiles feel. They go in
// twos where registers allow.
template <class Codec, int kRows, int kMaxRows>
constexpr int kOperandsPerBatch =
    kMaxRows <= kShortRows && kRows <= (Codec::kWeights == 2 ? 40 : 32) && Codec::kLinear && Codec::kStepBytes <= 5120
        ? 2
        : 1;

// Leaves the cursor on the item's last stage, which the leading warpgroup still holds.
template <class Ops, class Sum, int kGroups, int kMaxRows>
__device__ __forceinline__ void multiply_steps(Sum (&sums)[2][kGroups][4], Ring<kMaxRows>& ring,
                                               StageCursor<kMaxRows>& cursor, const Gemm& gemm, int left, int warp) {
  using Codec = typename Ops::Codec;
  constexpr int kOperands = 2 * Ops::kDepths, kBatch = kOperandsPerBatch<Codec, kGroups * kGroupRows, kMaxRows>;
  constexpr int kStepBatches = kOperands / kBatch, kBatches = Ring<kMaxRows>::kSteps * kStepBatches;
  // The two tallest heights have no registers for shared shifts.
  constexpr bool kShares = (kGroups + 2) * kGroupRows <= kMaxRows;
  const int lane = fresh_thread() % kWarp;
  const auto strip_at = [&](int step) {
    return Codec(ring.stages[cursor.index].weights[warp / kStrips] + step * Codec::kStepBytes +
                     warp % kStrips * Codec::kStripBytes,
                 lane);
  };
  Codec codec = strip_at(0);
  uint32_t operands[kBatch][4];
  const auto decode_batch = [&](auto batch) LAGUNA_INLINED {
    unrolled<kBatch>([&](auto i) LAGUNA_INLINED {
      constexpr int kOperand = (decltype(batch)::value * kBatch + i.value) % kOperands;
      Ops::template decode<kOperand % 2, kOperand / 2, kShares>(codec, operands[i.value]);
    });
  };
  decode_batch(std::integral_constant<int, 0>{});
  unrolled<2 * kGroups>([&](auto i) LAGUNA_INLINED { clear(sums[i.value / kGroups][i.value % kGroups]); });
  const bool leads = warp < kStrips;
#pragma unroll 1
  do {
    const int stage = cursor.index;
    const uint32_t rows = describe_rows(ring.stages[stage].inputs);
    unrolled<kBatches>([&](auto batch) LAGUNA_INLINED {
      constexpr int kStep = batch.value / kStepBatches, kFirst = batch.value % kStepBatches * kBatch;
      unrolled<kBatch>([&](auto i) LAGUNA_INLINED { pin(operands[i.value]); });
      begin_mmas();
      unrolled<kBatch>([&](auto i) LAGUNA_INLINED {
        constexpr int kOperand = kFirst + i.value,
                      kOffset = kStep * sizeof ring.stages[0].inputs[0] + kOperand / 2 * 32;
        warpgroup_mma<Ops::kRowBytes>(sums[kOperand % 2], operands[i.value], rows + kOffset / kChunkBytes);
      });
      commit_mmas();
      if constexpr (batch.value + 1 == kBatches) {
        // The last stage decodes its own first operands again, in place of a branch.
        if (left > 1) cursor.advance();
        ring.filled[cursor.index].await(cursor.parity);
        codec = strip_at(0);
      } else if constexpr (kFirst + kBatch == kOperands) {
        codec = strip_at(kStep + 1);
      }
      await_mmas<1>();
      decode_batch(std::integral_constant<int, batch.value + 1>{});
    });
    // Never true. It keeps ptxas from putting that decoding off until after the wait.
    if (gemm.headroom < 0) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        store(ring.stages[0].inputs[0] + 16 * i, uint4{operands[i][0], operands[i][1], operands[i][2], operands[i][3]});
    }
    // With an MMA in flight across the loop's edge, ptxas reserves its operand for the whole
    // kernel, runs out of registers, and serialises every MMA.
    await_mmas<0>();
    if (left > 1 || !leads) ring.emptied[stage].arrive();
  } while (--left > 0);
  pin_sums(sums);
}

template <class Sum, int kGroups, int kMaxRows>
__device__ __forceinline__ void run_item(Sum (&sums)[2][kGroups][4], Ring<kMaxRows>& ring,
                                         StageCursor<kMaxRows>& cursor, const Gemm& gemm,
                                         const ItemCursor<kMaxRows>& turn, int warp) {
  const Item& item = ring.items[turn.index];
  const int stages = __shfl_sync(kAllLanes, unsigned(item.steps) / ring.kSteps, 0);
  with_operands<Sum>(item.codec, [&](auto operands) LAGUNA_INLINED {
    multiply_steps<decltype(operands)>(sums, ring, cursor, gemm, stages, warp);
  });
  // The warpgroups store in turn, so that one of them can always feed the tensor cores. The first
  // holds on to the last stage until it has stored, and the second waits for that.
  const bool leads = warp < kStrips;
  if (!leads) ring.emptied[cursor.index].await(cursor.parity);
  if constexpr (LinearCodecs::kCount > 0) ring.excesses_found[turn.index].await(turn.parity);
  float headroom = gemm.headroom;
  pin(headroom);
  const int lane = fresh_thread() % kWarp;
  store_results(sums, gemm, item, ring.excesses[turn.index], headroom, warp, lane);
  if (leads) ring.emptied[cursor.index].arrive();
  cursor.advance();
}

template <int kMaxRows>
__device__ __forceinline__ void skip_item(Ring<kMaxRows>& ring, StageCursor<kMaxRows>& cursor, int steps) {
#pragma unroll 1
  for (int step = 0; step < steps; step += ring.kSteps, cursor.advance()) {
    ring.filled[cursor.index].await(cursor.parity);
    ring.emptied[cursor.index].arrive();
  }
}

template <class Work, bool kMayBeInt8, int kMaxRows, int... kHeights>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<kMaxRows>)
    hopper_kernel(const __grid_constant__ Work work, const __grid_constant__ Gemm gemm) {
  auto& ring =
      *reinterpret_cast<Ring<kMaxRows>*>(shared_memory() + -shared_address(shared_memory()) % kSwizzleAlignment);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  if (threadIdx.x < ring.kStages) {
    ring.filled[threadIdx.x].initialise(gemm.input_rows ? 1 + kGatherThreads : 1);
    ring.emptied[threadIdx.x].initialise(kItemWarps * kWarp);
  }
  if (threadIdx.x < ring.kItems) ring.excesses_found[threadIdx.x].initialise(kGatherThreads);
  __syncthreads();
  await_plan(gemm);

  constexpr bool kShort = kResidentBlocks<kMaxRows> == 2;
  if (warp >= kItemWarps) {
    shrink_registers<kShort ? 32 : 40>();
    if (warp == kItemWarps) copy_in_bulk<kMayBeInt8>(ring, work, gemm);
    else copy_by_rows<kMayBeInt8>(ring, gemm);
  } else {
    grow_registers<kShort ? 104 : 232>();
    StageCursor<kMaxRows> cursor;
    for (ItemCursor<kMaxRows> turn;; turn.advance()) {
      ring.filled[cursor.index].await(cursor.parity);
      const Item item = ring.items[turn.index];
      if (item.rows == 0) break;
      if (warp / kStrips >= item.blocks) {
        skip_item(ring, cursor, item.steps);
        continue;
      }
      with_sums<kMayBeInt8, kHeights..., kMaxRows>(
          item, [&](auto& sums) LAGUNA_INLINED { run_item(sums, ring, cursor, gemm, turn, warp); });
    }
  }
}

template <bool kMayBeInt8, int kMaxRows, int... kHeights, class Work>
void launch_hopper(const Work& work, const Gemm& gemm, const Card& card, cudaStream_t stream) {
  constexpr int kBytes = sizeof(Ring<kMaxRows>) + kSwizzleAlignment, kBlocks = kResidentBlocks<kMaxRows>;
  static_assert(kBlocks * (kBytes + kReservedBytes) <= kMultiprocessorBytes, "the ring must fit");
  launch(hopper_kernel<Work, kMayBeInt8, kMaxRows, kHeights...>,
         {dim3(card.multiprocessors * kBlocks), kThreads, kBytes}, stream, work, gemm);
}

}  // namespace
}  // namespace laguna
