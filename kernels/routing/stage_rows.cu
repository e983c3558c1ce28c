// Makes the rows that gate and up read: x in range, and for the tail multiplied by suh and rotated.
// A thread block makes one copy of one row. Where no kernel plans the routes, one more does that.
#include "call.h"
#include "rotation.cuh"
#include "routing/few_routes.cuh"
#include "routing/inputs.cuh"

namespace laguna {
namespace {

constexpr int kMaxWarps = 24;
constexpr int kBatch = 3;  // blocks that a warp loads before it uses any

struct Copy {
  bool exists;
  int token;
  int vector;  // -1: plain
};

__device__ Copy copy_to_make(const Call& call, int chunk, int row, int copy) {
  if (call.staging == Staging::kByToken) return {true, row, copy - call.first_shared_copy()};
  if (call.staging == Staging::kInTiles) return {true, row, -1};
  int route = row, tail_slot;
  if (call.staging == Staging::kByRoute) {
    const int expert = routed_expert(call, route);
    if (expert < 0) return {};
    tail_slot = call.tail.slots[expert];
  } else {
    const int position = call.first_row(chunk) + row;
    if (!is_in_chunk(call, position, chunk)) return {};
    const SortedRoute sorted = call.plan.sorted[position];
    route = sorted.route, tail_slot = sorted.kind == TileKind::kHot ? -1 : sorted.slot;
  }
  return {tail_slot >= 0 || copy == 0, route / call.top_k, tail_slot < 0 ? -1 : tail_slot * call.route_copies() + copy};
}

// The streaming kernel splits sums between warps, which add into these rows.
__device__ void clear_projections(const Call& call, int row) {
  const int quads = (call.staging == Staging::kByRoute ? 1 : call.top_k) * call.width / 2;
  float4* projected = static_cast<float4*>(call.projected) + int64_t(row) * quads;
  const int stride = call.row_copies() * blockDim.x;
  for (int i = blockIdx.y * blockDim.x + threadIdx.x; i < quads; i += stride) projected[i] = float4{};
}

__device__ void make_copy(const Call& call, const Copy& copy, int64_t index) {
  __shared__ float warp_peaks[kMaxWarps];
  const int lane = threadIdx.x % kWarp, first = 4 * threadIdx.x, stride = 4 * blockDim.x;
  const Half* x = static_cast<const Half*>(call.x) + int64_t(copy.token) * call.hidden;
  const Half* suh = call.scales.gate_up_in + int64_t(copy.vector) * call.hidden;
  const bool rotated = copy.vector >= 0;
  const int linear = rotated ? call.scales.linear_inputs[copy.vector] : 0;
  float* values = reinterpret_cast<float*>(shared_memory());
  float* block_sums = values + call.hidden;
  float peak = 0;
  for (int start = first; start < call.hidden; start += kBatch * stride) {
    uint2 inputs[kBatch], factors[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int channel = start + i * stride;
      if (channel >= call.hidden) break;
      inputs[i] = load<uint2>(x + channel);
      if (rotated)
        factors[i] = {load<uint32_t>(suh + staged_channel(channel)), load<uint32_t>(suh + staged_channel(channel + 2))};
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int channel = start + i * stride;
      if (channel >= call.hidden) break;
      float4 value = from_model(inputs[i], call.is_bfloat16);
      if (rotated) value = rotate_exactly(value * from_halves(factors[i]), lane);
      peak = larger(peak, peak_of(value));
      store(values + channel, value);
    }
  }

  Format format = Format::kHalf;
  if (linear && call.method == Method::kStream) format = Format::kLimbs;
  if (linear && call.int8 && !call.plan.massive[copy.token]) format = Format::kInt8;
  const InputScale scale(format, block_peak(peak, warp_peaks));
  if (threadIdx.x == 0) call.row_factors[index] = scale.undo;
  uint8_t* row = call.rows + index * call.hidden_blocks() * kInputBlockBytes;
  for (int position = first; position < call.hidden; position += stride) {
    if (format == Format::kHalf) {
      const uint2 halves = to_halves(staged_values(values, Format::kHalf, position) * scale.apply);
      store(row + position * sizeof(Half), halves);
      if (!linear) continue;
      const float sum = warp_sum(halves);
      if (lane == 0) block_sums[position / kBlock] = sum;
    } else {
      uint8_t* step = row + position / kStep * step_row_bytes(format);
      store_integers(format, linear, staged_values(values, format, position) * scale.apply, position,
                     call.row_plane_bytes(), [&](int byte) { return step + byte; });
    }
  }
  if (!linear || format != Format::kHalf) return;
  // In one order, however many warps there are.
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  float sum = 0;
  for (int block = lane; block < call.hidden_blocks(); block += kWarp) sum += block_sums[block];
  sum = warp_sum(sum);
  if (lane == 0) call.input_sums[index * call.hidden_blocks()] = sum;
}

template <bool kPlans>
__global__ void __launch_bounds__(kMaxWarps* kWarp) stage_rows_kernel(const __grid_constant__ Call call, int chunk) {
  const bool streams = call.method == Method::kStream, is_last = blockIdx.x == 0 && blockIdx.y + 1 == gridDim.y;
  if (streams && is_last)
    prefetch_tables(call.hot, call.experts, threadIdx.x, blockDim.x),
        prefetch_tables(call.tail, call.experts, threadIdx.x, blockDim.x);
  // Otherwise this runs beside the plan.
  if (call.int8 || kPlans) pdl_wait();
  pdl_release();
  if constexpr (kPlans) {
    __shared__ uint4 keys[kFewRoutes / 4];
    if (is_last) plan_few_routes(call, call.plan, keys);
    if (blockIdx.y == call.row_copies()) return;
  }
  for_each_live_row(call, call.row_count(), [&](int row) LAGUNA_INLINED {
    const Copy copy = copy_to_make(call, chunk, row, blockIdx.y);
    if (streams) clear_projections(call, row);
    if (copy.exists) make_copy(call, copy, int64_t(row) * call.row_copies() + blockIdx.y);
  });
  // The next kernel waits for this one alone, and needs the plan too.
  if (blockIdx.x == 0) pdl_wait();
}

}  // namespace

void stage_rows(const Call& call, int chunk, cudaStream_t stream) {
  // A small batch fills the chip by sharing each row between more warps.
  const int rows = call.row_blocks(call.row_count()), copies = rows * call.row_copies(),
            wanted_warps = 24 * call.card.multiprocessors;
  // Gate and up wait for nothing else where this kernel plans, so there each warp gets little to do.
  const bool plans = call.skips_plan_kernel();
  const int turns = min(plans ? 2 : 2 * kBatch, ceil_div(copies * call.hidden_blocks(), wanted_warps));
  const int threads = min(kMaxWarps, ceil_div(call.hidden_blocks(), turns)) * kWarp;
  launch(plans ? stage_rows_kernel<true> : stage_rows_kernel<false>,
         {dim3(rows, call.row_copies() + plans), max(threads, plans * kFewRoutesThreads),
          (call.hidden + call.hidden_blocks()) * int(sizeof(float))},
         stream, call, chunk);
}

}  // namespace laguna
