// Turns a route's gate and up results into the staged fp16 inputs of down: silu(gate) * up, between
// the tail's rotations, and scaled into range again. A thread block takes one position.
#include "call.h"
#include "rotation.cuh"

namespace laguna {
namespace {

constexpr int kMaxWarps = 8;

// Comparisons, since fminf would turn a NaN into the limit.
__device__ float4 clamp(float4 values, float low, float high) {
  const auto one = [&](float value) { return value > high ? high : value < low ? low : value; };
  return {one(values.x), one(values.y), one(values.z), one(values.w)};
}

__device__ float4 silu(float4 values) {
  const auto one = [](float value) { return __fdividef(value, 1 + __expf(-value)); };
  return {one(values.x), one(values.y), one(values.z), one(values.w)};
}

__device__ uint2 as_halves(uint2 halves) { return halves; }
__device__ uint2 as_halves(float4 values) { return to_halves(values); }
__device__ float4 as_floats(uint2 halves) { return from_halves(halves); }
__device__ float4 as_floats(float4 values) { return values; }

// The streaming kernel adds into the output.
__device__ void clear_output(const Call& call) {
  if (blockIdx.x >= call.outputs()) return;
  float4* row = reinterpret_cast<float4*>(call.out + int64_t(blockIdx.x) * call.hidden);
  for (int i = threadIdx.x; i < call.hidden / 4; i += blockDim.x) row[i] = float4{};
}

// Leaves this warp's activations in `values`, and returns this lane's largest. `Results` is four
// results; the warp loads kBatch blocks of them before it uses any.
template <bool kHot, class Results, int kBatch>
__device__ __forceinline__ float compute_values(const Call& call, int slot, int position, float4* values) {
  const unsigned lane = threadIdx.x % kWarp, quads = call.width / 4;
  const int slices = kHot ? 1 : call.slices;
  const float* multipliers = (kHot ? call.hot : call.tail).multipliers + 3 * slot * slices;
  const Results* results = static_cast<const Results*>(call.projected) + int64_t(blockIdx.x) * 2 * quads;
  const uint2* svh = reinterpret_cast<const uint2*>(call.scales.gate_up_out) + int64_t(slot) * 2 * quads;
  const uint2* suh = reinterpret_cast<const uint2*>(call.scales.down_in) + int64_t(slot) * quads;
  const unsigned slice_per_block = ceil_div(slices << 16, call.width / kBlock);  // in 16.16 fixed point
  const Rotation<true> rotate(lane);
  float peak = 0;
  for (unsigned first = threadIdx.x; first < quads; first += kBatch * blockDim.x) {
    struct {
      unsigned quad;
      Results result[2];
      uint2 svh[2], suh;
      float multiplier[2];
    } batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      // A warp that runs out of blocks repeats its first.
      const unsigned quad = batch[i].quad = first + i * blockDim.x < quads ? first + i * blockDim.x : first;
      const unsigned slice = kHot ? 0 : quad / kWarp * slice_per_block >> 16;
      batch[i].multiplier[0] = multipliers[slice], batch[i].multiplier[1] = multipliers[slices + slice];
      if constexpr (!kHot) batch[i].svh[0] = svh[quad], batch[i].svh[1] = svh[quads + quad], batch[i].suh = suh[quad];
    }
    await_predecessor();
    const float factor = call.input_factors[position] * (kHot ? 1 : kRotationPairGain);
#pragma unroll
    for (auto& block : batch) block.result[0] = results[block.quad], block.result[1] = results[quads + block.quad];
#pragma unroll
    for (const auto& block : batch) {
      const auto true_value = [&](int matrix) {
        if constexpr (kHot) return as_floats(block.result[matrix]) * (block.multiplier[matrix] * factor);
        else return rotate.finely(as_halves(block.result[matrix])) * from_halves(block.svh[matrix]) * (block.multiplier[matrix] * factor);
      };
      float4 gate = true_value(0), up = true_value(1);
      if (const float limit = call.swiglu_limit; limit < INFINITY) {
        gate = clamp(gate, -INFINITY, limit);
        up = clamp(up, -limit, limit);
      }
      float4 value = silu(gate) * up;
      if constexpr (!kHot) value = value * from_halves(block.suh);
      peak = fmaxf(peak, peak_of(value));
      values[block.quad] = value;
    }
  }
  return peak;
}

template <bool kHot>
__device__ __forceinline__ void stage_values(const Call& call, const Seat& seat, int position, const float* values, float scale) {
  const Rotation<false> rotate(threadIdx.x % kWarp);
  const int first = 4 * threadIdx.x, stride = 4 * blockDim.x;
  const float *low = values + staged_channel(first), *high = values + staged_channel(first + 2);
  uint8_t* target = reinterpret_cast<uint8_t*>(call.activated + int64_t(seat.first) * call.width) +
                    staged_offset(seat.rows, position - seat.first, first);
#pragma unroll 2
  for (int done = 0; first + done < call.width; done += stride, target += stride * seat.rows * sizeof(Half)) {
    const float2 a = load<float2>(low + done), b = load<float2>(high + done);
    const uint2 halves = to_halves(float4{a.x, a.y, b.x, b.y} * scale);
    store(target, kHot ? halves : to_halves(rotate(halves)));
  }
}

template <class Results, int kBatch>
__global__ void __launch_bounds__(kMaxWarps* kWarp, 4) activate_kernel(const __grid_constant__ Call call, int chunk) {
  __shared__ float warp_peaks[kMaxWarps];
  release_successor();
  if (call.method == Method::kStream) clear_output(call);
  const int position = chunk * call.chunk_routes + blockIdx.x;
  const Seat seat = call.plan.seats[min(position, call.routes - 1)];
  if (position < call.plan.marks[chunk].position || position >= call.plan.marks[chunk + 1].position) {
    return await_predecessor();
  }

  const float weight = call.weight_on_input ? 1.0f : call.router_weights[seat.route];
  float4* values = reinterpret_cast<float4*>(shared_memory());
  const float peak = seat.hot ? compute_values<true, Results, kBatch>(call, seat.slot, position, values)
                              : compute_values<false, Results, kBatch>(call, seat.slot, position, values);
  const RangeScale scale(block_peak(peak, warp_peaks));
  if (threadIdx.x == 0) call.output_factors[position] = scale.undo * inverse_headroom(call.width) * weight * call.routed_scale;
  if (seat.hot) stage_values<true>(call, seat, position, &values->x, scale.apply);
  else stage_values<false>(call, seat, position, &values->x, scale.apply);
}

template <class Results, int kBatch>
void launch_activate(const Call& call, int chunk, cudaStream_t stream) {
  // A small batch fills the chip by sharing each row between warps. Each warp has a cost of its own.
  const int blocks = call.width / kBlock, wanted_warps = 32 * call.multiprocessors;
  const int warps = max(ceil_div(wanted_warps, call.chunk_capacity()), blocks / 8);
  const Grid grid{dim3(call.chunk_capacity()), min(warps, min(kMaxWarps, ceil_div(blocks, kBatch))) * kWarp,
                  call.width * int(sizeof(float))};
  launch(activate_kernel<Results, kBatch>, grid, stream, call, chunk);
}

}  // namespace

void activate(const Call& call, int chunk, cudaStream_t stream) {
  if (call.method == Method::kStream && call.routes * 8 <= 32 * call.multiprocessors) launch_activate<float4, 1>(call, chunk, stream);
  else if (call.method == Method::kStream) launch_activate<float4, 2>(call, chunk, stream);
  else launch_activate<uint2, 2>(call, chunk, stream);
}

}  // namespace laguna
