// Sums the down results that were stored by route into the output, rotating the tail's on the way.
// A thread block takes one output row, and adds in the router's order: the sum is reproducible.
#include "call.h"
#include "rotation.cuh"

namespace laguna {
namespace {

constexpr int kWarps = 4;
constexpr int kLoads = 6;  // blocks of results that a warp loads before it uses any
constexpr int kWideSpan = 3;
constexpr int kLineHalves = 64;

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

// Fused by name, so that every span rounds alike and a row's bits do not depend on its batch.
__device__ void add_scaled(float4& sum, float4 values, float factor) {
  sum = {fmaf(values.x, factor, sum.x), fmaf(values.y, factor, sum.y), fmaf(values.z, factor, sum.z), fmaf(values.w, factor, sum.w)};
}

// A warp takes kSpan neighbouring blocks at a time, which share each term's look-up.
template <int kSpan>
__global__ void __launch_bounds__(kWarps* kWarp)
    combine_kernel(const __grid_constant__ Call call, const __grid_constant__ Product down) {
  constexpr int kBatch = kLoads / kSpan, kSpanLines = kSpan * kBlock / kLineHalves;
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
  for (int block = (blockIdx.y * kWarps + warp) * kSpan; block < down.tail.live_blocks; block += gridDim.y * kWarps * kSpan) {
    const int channel = block * kBlock + 4 * lane;
    float4 sums[kSpan] = {};
    for (int first = 0; first < count; first += kBatch) {
      // The next batch waits in L2, where it costs no registers.
      if (const int next = first + kBatch + lane / kSpanLines; lane < kBatch * kSpanLines && next < count) {
        prefetch_line(terms[next].results + block * kBlock + lane % kSpanLines * kLineHalves);
      }
      uint2 results[kBatch][kSpan], svh[kBatch][kSpan];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Term& term = terms[min(first + i, count - 1)];
#pragma unroll
        for (int j = 0; j < kSpan; ++j) {
          results[i][j] = load<uint2>(term.results + channel + j * kBlock);
          svh[i][j] = term.svh ? load<uint2>(term.svh + channel + j * kBlock) : uint2{};
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i >= count) break;
        const Term& term = terms[first + i];
        if (term.svh) {
#pragma unroll
          for (int j = 0; j < kSpan; ++j) add_scaled(sums[j], rotate(results[i][j]) * from_halves(svh[i][j]), term.factor);
        } else {
#pragma unroll
          for (int j = 0; j < kSpan; ++j) add_scaled(sums[j], from_halves(results[i][j]), term.factor);
        }
      }
    }
#pragma unroll
    for (int j = 0; j < kSpan; ++j) store(out + channel + j * kBlock, sums[j]);
  }
}

}  // namespace

void combine(const Call& call, const Product& down, cudaStream_t stream) {
  // A small batch fills the chip by sharing each row between several thread blocks.
  const int wanted_blocks = 32 * call.multiprocessors;
  const int shares = min(ceil_div(wanted_blocks, call.outputs()), ceil_div(down.tail.live_blocks, kWarps));
  const int shared_bytes = call.routes_per_output * call.slices * sizeof(Term);
  const bool wide = shares == 1 && down.tail.live_blocks % (kWarps * kWideSpan) == 0;
  const auto kernel = wide ? combine_kernel<kWideSpan> : combine_kernel<1>;
  launch(kernel, {dim3(call.outputs(), shares), kWarps * kWarp, shared_bytes}, stream, call, down);
}

}  // namespace laguna
