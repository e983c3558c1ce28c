// Sums the down results that were stored by route into the output, rotating the tail's on the way.
// A thread block takes one output row, and adds in an order that only that row's routes decide.
#include "call.h"
#include "rotation.cuh"
#include "routing/routes.cuh"

namespace laguna {
namespace {

constexpr int kWarps = 4;
constexpr int kWideSpan = 3;
constexpr int kLineHalves = 64;

// One slice of one route.
struct Term {
  const Half* results;
  const Half* svh;  // null for a hot expert
  float factor;
};

LAGUNA_INLINE int most_terms(const Call& call) { return call.routes_per_output * (call.hot.slices + call.tail.slices); }

// Lists the row's terms without gaps, and returns their number. One warp calls it. They go by tier
// and slice, which puts those with the same svh next to each other.
__device__ int list_terms(const Call& call, const Gemm& down, int row, Term* terms, int lane) {
  int count = 0;
  for (int first = 0; first < most_terms(call); first += kWarp) {
    const int index = first + lane, turn = index / call.routes_per_output;
    const bool hot = turn < call.hot.slices;
    const int slice = hot ? turn : turn - call.hot.slices;
    const int position = index < most_terms(call)
                             ? call.plan.positions[row * call.routes_per_output + index % call.routes_per_output]
                             : -1;
    Term term{};
    bool exists = false;
    if (position >= 0) {
      const SortedRoute sorted = call.plan.sorted[position];
      if ((sorted.kind == TileKind::kHot) == hot) {
        const Tier& tier = hot ? call.hot : call.tail;
        const int at = sorted.slot * tier.slices + slice;
        exists = tier.spans[at].blocks > 0;
        term.results = call.terms + int64_t(position) * down.result_stride + slice * down.tail.blocks * kBlock;
        term.factor = call.output_factors[position * call.most_slices() + slice] * (hot ? 1 : kRotationPairGain);
        if (!hot)
          term.svh =
              call.scales.down_out + int64_t(call.scales.output_vectors[at]) * call.hidden + down.first_block * kBlock;
      }
    }
    const uint32_t existing = __ballot_sync(kAllLanes, exists);
    if (exists) terms[count + __popc(existing & ((1u << lane) - 1))] = term;
    count += __popc(existing);
  }
  return count;
}

// A warp's sums of kSpan neighbouring blocks. Each term has an svh of its own.
template <int kSpan>
struct RotateEach {
  static constexpr int kBatch = 6 / kSpan;  // terms that a warp loads before it uses any

  struct Loaded {
    uint2 results[kSpan], svh[kSpan];
  };

  float4 sums[kSpan] = {};

  __device__ static Loaded load_term(const Term& term, int channel) {
    Loaded loaded;
#pragma unroll
    for (int i = 0; i < kSpan; ++i) {
      loaded.results[i] = load<uint2>(term.results + channel + i * kBlock);
      loaded.svh[i] = term.svh ? load<uint2>(term.svh + channel + i * kBlock) : uint2{};
    }
    return loaded;
  }

  __device__ void add(const Term* term, bool, const Loaded& loaded, const Rotation<true>& rotate, int) {
    if (term->svh) {
#pragma unroll
      for (int i = 0; i < kSpan; ++i)
        sums[i] = multiply_add(rotate(loaded.results[i]) * from_halves(loaded.svh[i]), term->factor, sums[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kSpan; ++i) sums[i] = multiply_add(from_halves(loaded.results[i]), term->factor, sums[i]);
    }
  }
};

// The same where the layer shares its svh: terms are summed first, and rotated once.
template <int kSpan>
struct RotateSums {
  static constexpr int kBatch = kSpan == 1 ? 10 : 5;

  struct Loaded {
    uint2 results[kSpan];
  };

  float4 sums[kSpan] = {}, pending[kSpan] = {};

  __device__ static Loaded load_term(const Term& term, int channel) {
    Loaded loaded;
#pragma unroll
    for (int i = 0; i < kSpan; ++i) loaded.results[i] = load<uint2>(term.results + channel + i * kBlock);
    return loaded;
  }

  __device__ void add(const Term* term, bool is_last, const Loaded& loaded, const Rotation<true>& rotate, int channel) {
#pragma unroll
    for (int i = 0; i < kSpan; ++i) pending[i] = multiply_add(from_halves(loaded.results[i]), term->factor, pending[i]);
    if (!is_last && term[1].svh == term->svh) return;
#pragma unroll
    for (int i = 0; i < kSpan; ++i) {
      float factor = 1;
      if (term->svh) {
        const RangeScale scale(warp_peak(peak_of(pending[i])));
        pending[i] =
            rotate(to_halves(pending[i] * scale.apply)) * from_halves(load<uint2>(term->svh + channel + i * kBlock));
        factor = scale.undo;
      }
      sums[i] = multiply_add(pending[i], factor, sums[i]);
      pending[i] = {};
    }
  }
};

// What the biases of down add to four of a row's channels. Each lane looks up one route.
__device__ float4 biases_of_row(const Call& call, int row, int channel, int lane) {
  float4 sum{};
  for (int first = 0; first < call.routes_per_output; first += kWarp) {
    const int route = row * call.routes_per_output + first + lane, count = min(kWarp, call.routes_per_output - first);
    const int position = lane < count ? call.plan.positions[route] : -1;
    const SortedRoute sorted = position < 0 ? SortedRoute{} : call.plan.sorted[position];
    const float weight = position < 0 || call.weight_on_input ? 1 : call.router_weights[route];
    const uint32_t live = __ballot_sync(kAllLanes, position >= 0);
    const uint32_t hot = __ballot_sync(kAllLanes, sorted.kind == TileKind::kHot);
    for (int i = 0; i < count; ++i) {
      const int64_t slot = __shfl_sync(kAllLanes, sorted.slot, i);
      const float factor = __shfl_sync(kAllLanes, weight, i) * call.routed_scale;
      const float* biases = (hot >> i & 1 ? call.hot : call.tail).down_biases;
      if (live >> i & 1) sum = multiply_add(load<float4>(biases + slot * call.hidden + channel), factor, sum);
    }
  }
  return sum;
}

// A warp takes kSpan neighbouring blocks at a time, which share each term's look-up.
template <template <int> class Sums, int kSpan, bool kBiased>
__device__ __forceinline__ void combine_row(const Call& call, const Gemm& down, int row) {
  constexpr int kBatch = Sums<kSpan>::kBatch, kSpanLines = kSpan * kBlock / kLineHalves;
  __shared__ int term_count;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  Term* terms = reinterpret_cast<Term*>(shared_memory());
  if (warp == 0) {
    const int count = list_terms(call, down, row, terms, lane);
    if (lane == 0) term_count = count;
  }
  const Rotation<true> rotate(lane);
  __syncthreads();

  const int count = term_count;
  float* out = call.out + int64_t(row) * call.hidden + down.first_block * kBlock;
  for (int block = (blockIdx.y * kWarps + warp) * kSpan; block < down.tail.blocks;
       block += gridDim.y * kWarps * kSpan) {
    const int channel = block * kBlock + 4 * lane;
    Sums<kSpan> total;
    if constexpr (kBiased) {
      static_assert(kSpan == 1);
      total.sums[0] = biases_of_row(call, row, down.first_block * kBlock + channel, lane);
    }
    for (int first = 0; first < count; first += kBatch) {
      // The next batch waits in L2, where it costs no registers.
      if (const int next = first + kBatch + lane / kSpanLines; lane < kBatch * kSpanLines && next < count) {
        prefetch_line(terms[next].results + block * kBlock + lane % kSpanLines * kLineHalves);
      }
      typename Sums<kSpan>::Loaded loaded[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) loaded[i] = total.load_term(terms[min(first + i, count - 1)], channel);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i >= count) break;
        total.add(terms + first + i, first + i + 1 == count, loaded[i], rotate, channel);
      }
    }
#pragma unroll
    for (int i = 0; i < kSpan; ++i) store(out + channel + i * kBlock, total.sums[i]);
  }
}

template <template <int> class Sums, int kSpan, bool kBiased = false>
__global__ void __launch_bounds__(kWarps* kWarp, resident_by_card(0, 5))
    combine_kernel(const __grid_constant__ Call call, const __grid_constant__ Gemm down) {
  pdl_release();
  pdl_wait();
  for_each_live_row(call, call.outputs(),
                    [&](int row) LAGUNA_INLINED { combine_row<Sums, kSpan, kBiased>(call, down, row); });
}

}  // namespace

void combine(const Call& call, const Gemm& down, cudaStream_t stream) {
  // A small batch fills the chip by sharing each row between several thread blocks.
  const int blocks = down.tail.blocks, wanted_blocks = 32 * call.card.multiprocessors;
  const int rows = call.row_blocks(call.outputs());
  const int shares = min(ceil_div(wanted_blocks, rows), ceil_div(blocks, kWarps));
  const bool wide = shares == 1 && blocks % (kWarps * kWideSpan) == 0;
  auto kernel = wide ? combine_kernel<RotateEach, kWideSpan> : combine_kernel<RotateEach, 1>;
  if (call.scales.shared_outputs) kernel = wide ? combine_kernel<RotateSums, kWideSpan> : combine_kernel<RotateSums, 1>;
  if (call.has_biases())
    kernel = call.scales.shared_outputs ? combine_kernel<RotateSums, 1, true> : combine_kernel<RotateEach, 1, true>;
  launch(kernel, {dim3(rows, shares), kWarps * kWarp, most_terms(call) * int(sizeof(Term))}, stream, call, down);
}

}  // namespace laguna
