// Sums the down results that were stored by route into the output, rotating the tail's on the way.
// A thread block takes one output row, and adds in the router's order: the sum is reproducible.
#include "call.h"
#include "rotation.cuh"

namespace laguna {
namespace {

constexpr int kWarps = 4;
constexpr int kBatch = 6;  // terms that a warp loads before it uses any

// One slice of one route.
struct Term {
  const Half* results;
  const Half* svh;  // null for a hot expert
  float factor;
};

// Lists the row's terms without gaps, and returns their number. One warp calls it.
__device__ int list_terms(const Call& call, const Product& down, Term* terms, int lane) {
  const int candidates = call.routes_per_output * call.slices;
  int count = 0;
  for (int first = 0; first < candidates; first += kWarp) {
    const int index = first + lane, slice = index % call.slices;
    const int route = blockIdx.x * call.routes_per_output + index / call.slices;
    const int position = index < candidates ? call.plan.positions[route] : -1;
    const Seat seat = position >= 0 ? call.plan.seats[position] : Seat{};
    const bool exists = position >= 0 && (slice == 0 || !seat.hot);
    const uint32_t existing = __ballot_sync(kAllLanes, exists);
    if (exists) {
      Term term{call.terms + int64_t(position) * down.result_stride + slice * down.tail.live_blocks * kBlock, nullptr,
                call.output_factors[position]};
      if (seat.hot) {
        term.factor *= call.hot.multipliers[3 * seat.slot + 2];
      } else {
        term.factor *= call.tail.multipliers[(3 * seat.slot + 2) * call.slices + slice] * kRotationPairGain;
        term.svh = call.scales.down_out + int64_t(seat.slot * call.slices + slice) * call.hidden +
                   down.tail.first_block * kBlock;
      }
      terms[count + __popc(existing & ((1u << lane) - 1))] = term;
    }
    count += __popc(existing);
  }
  return count;
}

__global__ void __launch_bounds__(kWarps* kWarp)
    combine_kernel(const __grid_constant__ Call call, const __grid_constant__ Product down) {
  __shared__ int term_count;
  release_successor();
  await_predecessor();
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  Term* terms = reinterpret_cast<Term*>(shared_memory());
  if (warp == 0) {
    const int count = list_terms(call, down, terms, lane);
    if (lane == 0) term_count = count;
  }
  const Rotation<true> rotate(lane);
  __syncthreads();

  const int count = term_count;
  float* out = call.out + int64_t(blockIdx.x) * call.hidden + down.tail.first_block * kBlock;
  for (int block = blockIdx.y * kWarps + warp; block < down.tail.live_blocks; block += gridDim.y * kWarps) {
    const int channel = block * kBlock + 4 * lane;
    float4 sum{};
    for (int first = 0; first < count; first += kBatch) {
      uint2 results[kBatch], svh[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Term& term = terms[min(first + i, count - 1)];
        results[i] = load<uint2>(term.results + channel);
        svh[i] = term.svh ? load<uint2>(term.svh + channel) : uint2{};
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i >= count) break;
        const Term& term = terms[first + i];
        sum = sum + (term.svh ? rotate(results[i]) * from_halves(svh[i]) : from_halves(results[i])) * term.factor;
      }
    }
    store(out + channel, sum);
  }
}

}  // namespace

void combine(const Call& call, const Product& down, cudaStream_t stream) {
  // A small batch fills the chip by sharing each row between several thread blocks.
  const int wanted_blocks = 32 * call.multiprocessors;
  const int shares = min(ceil_div(wanted_blocks, call.outputs()), ceil_div(down.tail.live_blocks, kWarps));
  const int shared_bytes = call.routes_per_output * call.slices * sizeof(Term);
  launch(combine_kernel, {dim3(call.outputs(), shares), kWarps * kWarp, shared_bytes}, stream, call, down);
}

}  // namespace laguna
