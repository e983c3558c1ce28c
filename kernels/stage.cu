// Gathers each route's row of x as the fp16 inputs of gate and up: scaled into range, and for a
// tail expert multiplied by suh and rotated, once for each of its matrices.
//
// A warp takes one position. Neighbours mostly share an expert, so its suh stays in L1.
#include "call.h"
#include "rotation.cuh"

namespace laguna {
namespace {

constexpr int kWarps = 8;

__device__ float row_peak(const ModelPair* row, int hidden, int lane) {
  ModelPair peak = narrow(0, 0);
#pragma unroll 12
  for (int pair = 4 * lane; pair < hidden / 2; pair += 4 * kWarp) {
    const uint4 words = load<uint4>(row + pair);
    const auto magnitude = [](uint32_t word) { return __habs2(bit_cast<ModelPair>(word)); };
    peak = __hmax2(peak, __hmax2(__hmax2(magnitude(words.x), magnitude(words.y)),
                                 __hmax2(magnitude(words.z), magnitude(words.w))));
  }
  const float2 both = widen(peak);
  return warp_peak(fmaxf(both.x, both.y));
}

// The streaming kernel splits sums between warps, which add into this row.
__device__ void clear_projection(const Call& call, int position, int lane) {
  float4* row = static_cast<float4*>(call.projected) + int64_t(position) * (call.width / 2);
  for (int i = blockIdx.y * kWarp + lane; i < call.width / 2; i += gridDim.y * kWarp) row[i] = float4{};
}

__global__ void __launch_bounds__(kWarps* kWarp) stage_kernel(const __grid_constant__ Call call, int chunk) {
  // In this order, every later kernel may read the plan before it waits.
  await_predecessor();
  release_successor();
  const int lane = threadIdx.x % kWarp, base = chunk * call.chunk_routes;
  const int position = base + blockIdx.x * kWarps + threadIdx.x / kWarp;
  const Seat seat = call.plan.seats[min(position, call.routes - 1)];
  if (position < call.plan.marks[chunk].position || position >= call.plan.marks[chunk + 1].position) return;

  const ModelPair* row = static_cast<const ModelPair*>(call.x) + int64_t(seat.route / call.top_k) * (call.hidden / 2);
  const RangeScale scale(row_peak(row, call.hidden, lane));
  if (blockIdx.y == 0 && lane == 0) {
    const float weight = call.weight_on_input ? call.router_weights[seat.route] : 1.0f;
    call.input_factors[position] = scale.undo / headroom(call.hidden) * weight;
  }
  if (call.method == Method::kStream) clear_projection(call, position, lane);

  uint8_t* staged = reinterpret_cast<uint8_t*>(call.staged + int64_t(seat.first - base) * call.staged_stride()) +
                    staged_offset(seat.rows, position - seat.first, 4 * lane);
  const int blocks = call.hidden / kBlock, block_bytes = seat.rows * kBlock * sizeof(Half);
  const auto scaled_block = [&](int block) {
    const ModelPair* pairs = row + block * (kBlock / 2);
    const float2 low = widen(pairs[staged_channel(4 * lane) / 2]), high = widen(pairs[staged_channel(4 * lane + 2) / 2]);
    return to_halves(float4{low.x, low.y, high.x, high.y} * scale.apply);
  };
  if (seat.hot) {
#pragma unroll 4
    for (int block = blockIdx.y; block < blocks; block += gridDim.y) store(staged + block * block_bytes, scaled_block(block));
    return;
  }

  const Rotation<false> rotate(lane);
  const Half* suh = call.scales.gate_up_in + int64_t(seat.slot) * call.staged_stride() + 4 * lane;
  const int parts = 2 * call.slices;
  constexpr int kBatch = 4;  // loads in flight
  for (int block = blockIdx.y; block < blocks; block += gridDim.y) {
    const uint2 values = scaled_block(block);
    for (int first = 0; first < parts; first += kBatch) {
      uint2 factors[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) factors[i] = load<uint2>(suh + (min(first + i, parts - 1) * blocks + block) * kBlock);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float4 rotated = rotate({multiply_halves(values.x, factors[i].x), multiply_halves(values.y, factors[i].y)});
        if (first + i < parts) store(staged + ((first + i) * blocks + block) * block_bytes, to_halves(rotated));
      }
    }
  }
}

}  // namespace

void stage_inputs(const Call& call, int chunk, cudaStream_t stream) {
  // A small batch fills the chip by sharing each row between several warps.
  const int positions = call.chunk_capacity(), wanted_warps = 32 * call.multiprocessors;
  const int shares = min(ceil_div(wanted_warps, positions), call.hidden / kBlock);
  launch(stage_kernel, {dim3(ceil_div(positions, kWarps), shares), kWarps * kWarp}, stream, call, chunk);
}

}  // namespace laguna
