// A layer's experts for a few tokens, in two launches: gate and up, then down. Each thread block makes its own
// inputs. Gate's and up's leave their sums apart, and down's add those up as they read them.
#pragma once

#include "activation.cuh"
#include "decode/loop.cuh"
#include "decode/segments.cuh"
#include "occupancy.cuh"
#include "rotation.cuh"

namespace laguna {
namespace {

using ExpertLoop = DecodeLoop<1, RowForms::kRepeated>;

// Thread block b's sums of unit u are number b + u, which no other pair has.
__device__ __forceinline__ float4* partial_sums(const Call& call, const Decode& decode, int number, int row, int lane) {
  return static_cast<float4*>(call.projected) + (number * decode.tile_rows + row) * kWarp + lane;
}

// The two kinds of inputs: a lane's four of one block.
struct TokenInputs {
  uint2 x, suh;

  __device__ __forceinline__ void load_block(const Call& call, const Decode&, const Segment& segment, int row,
                                             int block, int lane) {
    const int channel = block * kBlock + 4 * lane, token = quotient(segment.tile.routes[row], call.top_k);
    x = load<uint2>(static_cast<const Half*>(call.x) + token * call.hidden + channel);
    if (segment.suh)
      suh = {load<uint32_t>(segment.suh + staged_channel(channel)),
             load<uint32_t>(segment.suh + staged_channel(channel + 2))};
  }

  __device__ __forceinline__ float4 values(const Call& call) const { return from_model(x, call.is_bfloat16); }
};

// kPlain promises `Call::is_plain`, here and below. The other kinds' code would cost one token up to 2%.
template <bool kPlain>
struct ActivatedInputs {
  float4 sums[2];
  uint2 suh;

  __device__ __forceinline__ void load_block(const Call& call, const Decode& decode, const Segment& segment, int row,
                                             int block, int lane) {
    if (segment.suh) suh = load<uint2>(segment.suh + block * kBlock + 4 * lane);
    const float* biases = kPlain ? nullptr : (segment.tile.hot ? call.hot : call.tail).gate_up_biases;
    const bool gated = kPlain || call.activation.gated;
    const int squares = segment.source_share, before = block * segment.source_step;
    const float4* terms[2];
    int counts[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int start = segment.source_squares[i] + before * call.hidden_blocks(), first = quotient(start, squares);
      counts[i] = i == kGate || gated ? quotient(start + call.hidden_blocks() - 1, squares) - first + 1 : 0;
      terms[i] = partial_sums(call, decode, first + segment.source_units[i] + before, row, lane);
      sums[i] = biases ? load<float4>(biases + int64_t(2 * segment.tile.slot + i) * call.width + segment.first_channel +
                                      block * kBlock + 4 * lane)
                       : float4{};
    }
    pdl_wait();
    constexpr int kAtOnce = 3;
#pragma unroll 1
    for (int done = 0; done < max(counts[0], counts[1]); done += kAtOnce) {
      float4 loaded[2 * kAtOnce];
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        const int term = done + i / 2;
        loaded[i] = term < counts[i % 2] ? load_from_l2(terms[i % 2] + term * decode.tile_rows * kWarp) : float4{};
      }
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) sums[i % 2] = sums[i % 2] + loaded[i];
    }
  }

  __device__ __forceinline__ float4 values(const Call& call) const {
    return activated<kPlain>(call.activation, sums[kGate], sums[kUp]);
  }
};

// A segment that is shorter than the depth stages only its own blocks, in the order in which it meets them.
__device__ __forceinline__ bool stages_all(const Segment& segment) { return segment.squares >= segment.depth; }

// A warp's batch of blocks hide one another's latency.
template <class Inputs, int kBatch>
__device__ __forceinline__ void stage_inputs(const ExpertLoop& loop, const Call& call, const Decode& decode,
                                             const Segment& segment, int warp, int lane) {
  const int blocks = min(segment.squares, segment.depth), first = stages_all(segment) ? 0 : segment.input_block;
#pragma unroll 1
  for (int row = 0; row < segment.tile.rows; ++row) {
#pragma unroll 1
    for (int index = warp; index < blocks; index += kBatch * kDecodeWarps) {
      Inputs inputs[kBatch];
      StagedBlock staged[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int own = index + i * kDecodeWarps, block = first + (own < blocks ? own : index);
        staged[i] = {row, own, own < blocks, 1};
        inputs[i].load_block(call, decode, segment, row, block < segment.depth ? block : block - segment.depth, lane);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) staged[i].values = inputs[i].values(call);
      if (segment.suh) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          staged[i].values = rotate_exactly(staged[i].values * from_halves(inputs[i].suh), lane);
      }
      if (!loop.in_limbs()) {
#pragma unroll
        for (StagedBlock& block : staged) {
          const RangeScale range(warp_peak(peak_of(block.values)));
          block.values = block.values * range.apply, block.factor = range.undo;
        }
      }
      loop.stage(staged);
    }
  }
}

// Where a block of outputs has its svh.
template <bool kIsDown>
__device__ __forceinline__ const Half* svh_of(const Call& call, const Segment& segment, int block) {
  const int result = segment.result_block + block * segment.result_step;
  return segment.svh + (kIsDown ? block * kBlock : result % 2 * call.width + result / 2 * kBlock);
}

template <bool kIsDown, bool kPlain>
__device__ __forceinline__ void finish_row(float4 sums, const Call& call, const Decode& decode, const Work& work,
                                           const Segment& segment, int block, bool starts_block, int row, int lane) {
  const int route = segment.tile.routes[row];
  const float weight = work.router_weights[route];
  if (segment.svh) {
    const uint2 svh = load<uint2>(svh_of<kIsDown>(call, segment, block) + 4 * lane);
    sums = rotate_exactly(sums, lane) * from_halves(svh) * kRotationPairGain;
  }
  if constexpr (kIsDown) {
    const int channel = block * kBlock + 4 * lane;
    const float* biases = kPlain ? nullptr : (segment.tile.hot ? call.hot : call.tail).down_biases;
    sums = sums * segment.multipliers[0];
    if (biases && starts_block && segment.is_first_slice)
      sums = sums + load<float4>(biases + int64_t(segment.tile.slot) * call.hidden + channel);
    add_to_global(call.out + quotient(route, call.routes_per_output) * call.hidden + channel,
                  sums * call.output_weight(weight));
  } else {
    const float multiplier = segment.multipliers[(segment.result_block + block * segment.result_step) % 2];
    *partial_sums(call, decode, blockIdx.x + segment.first_unit + block, row, lane) =
        sums * (multiplier * (call.weight_on_input ? weight : 1.0f));
  }
}

// What the segment will wait for, other than its weights: a row of threads takes 64 bytes each.
template <bool kIsDown>
__device__ __forceinline__ void prefetch_vectors(const Call& call, const Segment& segment, unsigned thread) {
  constexpr int kPieces = 4, kPiece = kBlock / kPieces;
  if (!segment.suh) return;
  const int block = thread / kPieces, channel = thread % kPieces * kPiece;
  if (block < segment.depth) prefetch_line(segment.suh + block * kBlock + channel);
  if (block * segment.depth < segment.input_block + segment.squares)
    prefetch_line(svh_of<kIsDown>(call, segment, segment.block + block) + channel);
}

template <bool kIsDown, bool kPlain>
__device__ __forceinline__ void run_segment(const Call& call, const Decode& decode, const Work& work, int index,
                                            int warp, int lane) {
  const Segment& segment = work.segments[index];
  ExpertLoop loop({segment.weights, segment.codec, segment.step_bytes, segment.squares, segment.tile.rows},
                  decode.room);
  if constexpr (kIsDown) {
    if (index == 0) prefetch_vectors<true>(call, segment, threadIdx.x);
    stage_inputs<ActivatedInputs<kPlain>, 1>(loop, call, decode, segment, warp, lane);
    pdl_wait();
    pdl_release();
  } else {
    if (min(segment.squares, segment.depth) <= 2 * kDecodeWarps)
      stage_inputs<TokenInputs, 2>(loop, call, decode, segment, warp, lane);
    else stage_inputs<TokenInputs, 3>(loop, call, decode, segment, warp, lane);
  }
  __syncthreads();
  if (!kIsDown && index == 0) prefetch_vectors<false>(call, segment, threadIdx.x);
  if (index + 1 < work.segment_count) {
    const Segment& next = work.segments[index + 1];
    prefetch_vectors<kIsDown>(call, next, threadIdx.x);
    if (threadIdx.x * 64 < min(next.squares, kDecodeTeams) * kBlockSteps * next.step_bytes)
      prefetch_line(next.weights + threadIdx.x * 64);
  }
  const int depth = segment.depth, rows = segment.tile.rows;
  const bool is_trellis = segment.suh, all_staged = stages_all(segment);
  int input_block = segment.input_block, staged = all_staged ? input_block : 0, row = warp;
#pragma unroll 1
  for (int left = segment.squares, block = segment.block; left > 0; ++block) {
    const int squares = min(depth - input_block, left);
    loop.multiply(staged, squares, is_trellis);
    if (row < rows)
      finish_row<kIsDown, kPlain>(loop.row_sums(row), call, decode, work, segment, block, input_block == 0, row, lane);
    left -= squares, staged = all_staged ? 0 : squares, input_block = 0;
    row = (row + 3) % kDecodeWarps;  // the warps take turns, so that none falls behind
  }
}

// Each of these misses would otherwise wait for the one before.
__device__ __forceinline__ void prefetch_layer(const Call& call, int thread) {
  const int threads = blockDim.x - kWarp;
  if (blockIdx.x == 0)
    prefetch_tables(call.hot, call.experts, thread, threads), prefetch_tables(call.tail, call.experts, thread, threads);
  if (blockIdx.x == 1 && thread * 8 < call.tail.slot_count * call.tail.slices)
    prefetch_line(call.scales.input_vectors + thread * 16), prefetch_line(call.scales.output_vectors + thread * 8);
}

// Down adds into it.
__device__ __forceinline__ void clear_output(const Call& call, int lane) {
#pragma unroll 1
  for (int i = blockIdx.x * kWarp + lane; i < call.outputs() * call.hidden / 4; i += gridDim.x * kWarp)
    store(call.out + 4 * i, float4{});
}

template <bool kIsDown, bool kPlain>
__global__ void __launch_bounds__(kDecodeWarps* kWarp, kDecodeResident)
    experts_kernel(const __grid_constant__ Call call, const __grid_constant__ Decode decode) {
  __shared__ Work work;
  const int lane = threadIdx.x % kWarp, warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  // Gate and up are the call's first kernel, so they wait before they read a route.
  const auto await_routes = [] {
    if constexpr (!kIsDown) pdl_wait(), pdl_release();
  };
  if (warp > 0) {
    if constexpr (!kIsDown) prefetch_layer(call, threadIdx.x - kWarp);
    await_routes();
    if (!kIsDown && warp == 1) clear_output(call, lane);
    if (const int route = blockDim.x - 1 - threadIdx.x; route < call.routes)
      work.router_weights[route] = call.router_weights[route];
  } else if (decode.merges_routes) {
    await_routes();
    list_tiles(call, decode.tile_rows, work, lane);
  }
#pragma unroll 1
  for (int tried = 0;; tried += kListedSegments) {
    if (warp == 0) list_segments<kIsDown>(call, decode, work, tried, lane, await_routes);
    __syncthreads();
#pragma unroll 1
    for (int index = 0; index < work.segment_count; ++index)
      run_segment<kIsDown, kPlain>(call, decode, work, index, warp, lane);
    if (work.is_listed) break;
    __syncthreads();
  }
  if constexpr (kIsDown) pdl_wait();
}

inline Decode plan_decode(const Call& call, const Gemm& gate_up, const Gemm& down) {
  int most_staged = 0;
  const auto share_out = [&](const Gemm& gemm) {
    DecodeGemm shared{gemm, most_parts(gemm), most_units(gemm)};
    const int depth = std::max(gemm.hot.steps, gemm.tail.steps) / kBlockSteps;
    for (int tiles = call.tile_rows > 1 ? 0 : call.routes; tiles <= call.routes; ++tiles) {
      shared.shares[tiles] = shares_of(gemm, std::max(tiles, 1), call.decode_blocks());
      most_staged = std::max(most_staged, std::min(shared.shares[tiles].squares, depth));
    }
    return shared;
  };
  const DecodeGemm first = share_out(gate_up), second = share_out(down);
  const int budget = call.card.shared_bytes / kDecodeResident - kReservedBytes - ceil_div(sizeof(Work), 128) * 128;
  // An expert with more rows than a tile is decoded again, which is rare. Lower tiles leave room for deeper rings.
  DecodeNeeds needs{call.decode_rows(), most_staged, ExpertLoop::kBlockBytes, AllCodecs::kMaxStepBytes, true};
  const auto is_roomy = [&](const DecodeRoom& room) {
    return room.bytes <= budget && room.ring_bytes >= std::min(needs.step_bytes, 3072);
  };
  while (needs.rows > 1 && !is_roomy(DecodeRoom(needs, budget))) needs.rows /= 2;
  return {first, second, DecodeRoom(needs, budget), needs.rows, call.tile_rows > 1};
}

template <bool kIsDown, bool kPlain = false>
void launch_experts(const Call& call, const Gemm& gate_up, const Gemm& down, cudaStream_t stream) {
  const Decode decode = plan_decode(call, gate_up, down);
  launch(
      experts_kernel<kIsDown, kPlain>,
      {dim3(call.decode_blocks()), kDecodeWarps * kWarp, shared_request(call.card, decode.room.bytes, kDecodeResident)},
      stream, call, decode);
}

}  // namespace
}  // namespace laguna
