// Turns a route's gate and up results into the staged fp16 inputs of down: silu(gate) * up, between
// the tail's rotations, and scaled into range again. A thread block takes one position.
#include <type_traits>

#include "call.h"
#include "rotation.cuh"

#ifndef LAGUNA_X_ACT
#define LAGUNA_X_ACT 4
#endif
namespace laguna {
namespace {

constexpr int kMaxWarps = 8;

// Comparisons, since fminf would turn a NaN into the limit.
__device__ float swiglu(float gate, float up, float limit) {
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return __fdividef(gate, 1 + __expf(-gate)) * up;
}

__device__ uint2 as_halves(uint2 halves) { return halves; }
__device__ uint2 as_halves(float4 values) { return to_halves(values); }
__device__ float4 as_floats(uint2 halves) { return from_halves(halves); }
__device__ float4 as_floats(float4 values) { return values; }

// What one lane needs of one block besides the results: svh of gate and up, and suh of down.
struct BlockScales {
  uint2 gate, up, down;
  float gate_multiplier, up_multiplier;
};

__device__ BlockScales load_scales(const Call& call, const Seat& seat, int channel) {
  if (seat.hot) return {{}, {}, {}, call.hot.multipliers[3 * seat.slot], call.hot.multipliers[3 * seat.slot + 1]};
  const Half* svh = call.scales.gate_up_out + int64_t(seat.slot) * 2 * call.width + channel;
  const float* multipliers = call.tail.multipliers + 3 * seat.slot * call.slices + channel * call.slices / call.width;
  return {load<uint2>(svh), load<uint2>(svh + call.width),
          load<uint2>(call.scales.down_in + int64_t(seat.slot) * call.width + channel),
          multipliers[0], multipliers[call.slices]};
}

// The streaming kernel adds into the output.
__device__ void clear_output(const Call& call) {
  if (blockIdx.x >= call.outputs()) return;
  float4* row = reinterpret_cast<float4*>(call.out + int64_t(blockIdx.x) * call.hidden);
  for (int i = threadIdx.x; i < call.hidden / 4; i += blockDim.x) row[i] = float4{};
}

// `Results` is four results. A warp loads kBatch blocks before it uses any.
template <class Results, int kBatch>
__global__ void __launch_bounds__(kMaxWarps* kWarp) activate_kernel(const __grid_constant__ Call call, int chunk) {
  __shared__ float warp_peaks[kMaxWarps];
  release_successor();
  if (call.method == Method::kStream) clear_output(call);
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const int position = chunk * call.chunk_routes + blockIdx.x, blocks = call.width / kBlock;
  const Seat seat = call.plan.seats[min(position, call.routes - 1)];
  if (position < call.plan.marks[chunk].position || position >= call.plan.marks[chunk + 1].position) {
    return await_predecessor();
  }

  const Results* results = static_cast<const Results*>(call.projected) + int64_t(blockIdx.x) * (call.width / 2);
  float* values = reinterpret_cast<float*>(shared_memory());
  const Rotation<true> rotate_result(lane);
  float peak = 0;
  for (int first = warp * kBatch; first < blocks; first += warps * kBatch) {
    const auto channel = [&](int i) { return min(first + i, blocks - 1) * kBlock + 4 * lane; };
    BlockScales scales[kBatch];
    Results gates[kBatch], ups[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) scales[i] = load_scales(call, seat, channel(i));
    await_predecessor();
    const float factor = call.input_factors[position];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      gates[i] = results[channel(i) / 4];
      ups[i] = results[(call.width + channel(i)) / 4];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const auto true_value = [&](Results result, uint2 svh, float multiplier) {
        if (seat.hot) return as_floats(result) * (multiplier * factor);
        return rotate_result(as_halves(result)) * from_halves(svh) * (multiplier * factor * kRotationPairGain);
      };
      const float4 gate = true_value(gates[i], scales[i].gate, scales[i].gate_multiplier);
      const float4 up = true_value(ups[i], scales[i].up, scales[i].up_multiplier);
      const float limit = call.swiglu_limit;
      float4 value{swiglu(gate.x, up.x, limit), swiglu(gate.y, up.y, limit), swiglu(gate.z, up.z, limit),
                   swiglu(gate.w, up.w, limit)};
      if (!seat.hot) value = value * from_halves(scales[i].down);
      peak = fmaxf(peak, peak_of(value));
      store(values + channel(i), value);
    }
  }
  peak = warp_peak(peak);
  if (lane == 0) warp_peaks[warp] = peak;
  __syncthreads();

  const RangeScale scale(warp_peak(warp_peaks[min(lane, warps - 1)]));
  if (threadIdx.x == 0) {
    const float weight = call.weight_on_input ? 1.0f : call.router_weights[seat.route];
    call.output_factors[position] = scale.undo / headroom(call.width) * weight * call.routed_scale;
  }
  const Rotation<false> rotate_input(lane);
  uint8_t* activated = reinterpret_cast<uint8_t*>(call.activated + int64_t(seat.first) * call.width);
#pragma unroll kBatch
  for (int block = warp; block < blocks; block += warps) {
    const int first = block * kBlock + 4 * lane;
    const float2 low = load<float2>(values + staged_channel(first)), high = load<float2>(values + staged_channel(first + 2));
    uint2 halves = to_halves(float4{low.x, low.y, high.x, high.y} * scale.apply);
    if (!seat.hot) halves = to_halves(rotate_input(halves));
    store(activated + staged_offset(seat.rows, position - seat.first, first), halves);
  }
}

template <class Results, int kBatch>
void launch_activate(const Call& call, int chunk, cudaStream_t stream) {
  const int warps = min(kMaxWarps, ceil_div(call.width / kBlock, kBatch));
  const Grid grid{dim3(call.chunk_capacity()), warps * kWarp, call.width * int(sizeof(float))};
  launch(activate_kernel<Results, kBatch>, grid, stream, call, chunk);
}

}  // namespace

void activate(const Call& call, int chunk, cudaStream_t stream) {
  if (call.method == Method::kStream) launch_activate<float4, 1>(call, chunk, stream);
  else launch_activate<uint2, LAGUNA_X_ACT>(call, chunk, stream);
}

}  // namespace laguna
