// Turns a route's gate and up results into the staged inputs of down: the activation, between the
// tail's rotations, and scaled into range again. A thread block takes one position.
#include "activation.cuh"
#include "call.h"
#include "rotation.cuh"
#include "routing/inputs.cuh"
#include "routing/routes.cuh"

namespace laguna {
namespace {

constexpr int kMaxWarps = 8;

__device__ uint2 as_halves(uint2 halves) { return halves; }
__device__ uint2 as_halves(float4 values) { return to_halves(values); }
__device__ float4 as_floats(uint2 halves) { return from_halves(halves); }
__device__ float4 as_floats(float4 values) { return values; }

// The streaming kernel adds into the output.
__device__ void clear_output(const Call& call, int index) {
  if (index >= call.outputs()) return;
  float4* row = reinterpret_cast<float4*>(call.out + int64_t(index) * call.hidden);
  for (int i = threadIdx.x; i < call.hidden / 4; i += blockDim.x) row[i] = float4{};
}

// Lane s of every warp keeps slice s.
template <bool kHot, bool kMayBeIntegers>
struct Slices {
  Span span;
  float multipliers[kProjections];
  int copies[2] = {};
  int down_book = 0;

  __device__ Slices(const Call& call, int slot, int lane) {
    const Tier& tier = kHot ? call.hot : call.tail;
    const int index = min(lane, tier.slices - 1), slice = slot * tier.slices + index;
    span = tier.spans[slice];
    if (lane > index) span.blocks = 0;
#pragma unroll
    for (int i = 0; i < kProjections; ++i) multipliers[i] = tier.multipliers[slice * kProjections + i];
    if (kHot) return;
    if (kMayBeIntegers) down_book = call.scales.linear_downs[slice];
    if (call.staging == Staging::kInTiles) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      copies[i] = call.staging == Staging::kByToken
                      ? call.first_shared_copy() + call.scales.input_vectors[2 * slice + i]
                      : 2 * index + i;
    }
  }

  // -1 past the expert's last block.
  __device__ int owner_of(int block) const {
    return __ffs(__ballot_sync(kAllLanes, unsigned(block - span.first) < unsigned(span.blocks))) - 1;
  }
};

// `Results` is four results; a warp loads kBatch blocks of them before it uses any. kIntegers is the
// format of linear codebooks' inputs. An integer format is rotated before its peak is found, and fp16 after.
// kPlain is for gated SiLU without biases, which then pays nothing for the other kinds.
template <bool kHot, class Results, int kBatch, Format kIntegers, bool kPlain>
__device__ __forceinline__ void activate_route(const Call& call, const SortedRoute& sorted, int position, int index,
                                               int row, float* peaks) {
  // int8 rounds by the peak, so there each slice has its own, as in the reference.
  constexpr bool kPeakBySlice = kIntegers == Format::kInt8;
  const unsigned lane = threadIdx.x % kWarp, quads = call.width / 4;
  const Slices<kHot, kIntegers != Format::kHalf> slices(call, sorted.slot, lane);
  const bool integers =
      !kHot && (kIntegers == Format::kLimbs || (kIntegers == Format::kInt8 && sorted.kind == TileKind::kTailInt8));
  const auto is_integer = [&](int slice) { return integers && __shfl_sync(kAllLanes, slices.down_book, slice); };
  const float weight = call.router_weights[sorted.route];
  const Results* results = static_cast<const Results*>(call.projected) + int64_t(index) * 2 * quads;
  const uint2* svh = reinterpret_cast<const uint2*>(call.scales.gate_up_out) + int64_t(sorted.slot) * 2 * quads;
  const uint2* suh = reinterpret_cast<const uint2*>(call.scales.down_in) + int64_t(sorted.slot) * quads;
  const float4* biases = reinterpret_cast<const float4*>((kHot ? call.hot : call.tail).gate_up_biases);
  const bool gated = kPlain || call.activation.gated;
  float* values = reinterpret_cast<float*>(shared_memory());
  const float common_factor =
      call.gate_up_headroom * (kHot ? 1 : kRotationPairGain) * (call.weight_on_input ? weight : 1.0f);
  const Rotation<true> rotate_results(lane);
  float peak = 0, factors[2];
  pdl_wait();
#pragma unroll
  for (int i = 0; i < 2; ++i) factors[i] = call.row_factors[row * call.row_copies() + slices.copies[i]];

  for (unsigned first = threadIdx.x; first < quads; first += kBatch * blockDim.x) {
    struct {
      unsigned quad;
      Results result[2];
      uint2 svh[2], suh;
    } batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      // A warp that runs out of blocks repeats its first.
      const unsigned quad = batch[i].quad = first + i * blockDim.x < quads ? first + i * blockDim.x : first;
      if constexpr (!kHot) batch[i].svh[0] = svh[quad], batch[i].svh[1] = svh[quads + quad], batch[i].suh = suh[quad];
    }
#pragma unroll
    for (auto& block : batch) {
      block.result[0] = results[2 * block.quad - lane];
      if (gated) block.result[1] = results[2 * block.quad - lane + kWarp];
    }
#pragma unroll
    for (const auto& block : batch) {
      const int slice = slices.owner_of(block.quad / kWarp);
      if (slice < 0) continue;
      const auto true_value = [&](int matrix) {
        const float factor =
            __shfl_sync(kAllLanes, factors[matrix] * slices.multipliers[matrix] * common_factor, slice);
        if constexpr (kHot) return as_floats(block.result[matrix]) * factor;
        else
          return rotate_results.compensated(as_halves(block.result[matrix])) * from_halves(block.svh[matrix]) * factor;
      };
      float4 gate = true_value(kGate), up = gated ? true_value(kUp) : gate;
      if (!kPlain && biases) {
        const float4* own = biases + int64_t(sorted.slot) * 2 * quads + block.quad;
        gate = gate + own[0], up = up + own[quads];
      }
      float4 value = activated<kPlain>(call.activation, gate, up);
      if constexpr (!kHot) value = value * from_halves(block.suh);
      if (is_integer(slice)) value = rotate_exactly(value, lane);
      if constexpr (kPeakBySlice) {
        const float block_peak = warp_peak(peak_of(value));
        if (lane == slice) peak = larger(peak, block_peak);
      } else {
        peak = larger(peak, peak_of(value));
      }
      store(values + 4 * block.quad, value);
    }
  }
  if constexpr (kPeakBySlice) {
    peaks[threadIdx.x] = peak;
    __syncthreads();
    for (int other = lane; other < blockDim.x; other += kWarp) peak = larger(peak, peaks[other]);
  } else {
    peak = block_peak(peak, peaks);
  }

  const InputScale scale(is_integer(lane) ? kIntegers : Format::kHalf, peak);
  if (threadIdx.x < kWarp && slices.span.blocks > 0) {
    const float factor = call.down_headroom * call.output_weight(weight);
    call.output_factors[position * call.most_slices() + lane] = scale.undo * slices.multipliers[kDown] * factor;
  }
  const Rotation<false> rotate_inputs(lane);
  uint8_t* tile = call.activated + int64_t(sorted.first) * call.width_blocks() * kInputBlockBytes;
  const unsigned tile_row = position - sorted.first;
  const unsigned width = __reduce_add_sync(kAllLanes, slices.span.blocks) * kBlock;
#pragma unroll 2
  for (unsigned at = 4 * threadIdx.x; at < width; at += 4 * blockDim.x) {
    int slice = 0;
    float apply = scale.apply;
    if constexpr (kIntegers != Format::kHalf) {
      slice = slices.owner_of(at / kBlock);
      apply = __shfl_sync(kAllLanes, apply, slice);
    }
    if (is_integer(slice)) {
      // A slice starts where it would in fp16.
      const unsigned first_step = __shfl_sync(kAllLanes, slices.span.first, slice) * kBlockSteps;
      uint8_t* start = tile + tiled_offset(Format::kHalf, sorted.rows, 0, first_step, 0);
      const int book = kIntegers == Format::kLimbs ? __shfl_sync(kAllLanes, slices.down_book, slice) : 0;
      store_integers(kIntegers, book, staged_values(values, kIntegers, at) * apply, at, call.activated_plane_bytes(),
                     [&](int byte) {
                       return start + tiled_offset(kIntegers, sorted.rows, tile_row, at / kStep - first_step, byte);
                     });
      continue;
    }
    uint2 halves = to_halves(staged_values(values, Format::kHalf, at) * apply);
    if constexpr (!kHot) halves = to_halves(rotate_inputs(halves));
    store(tile + tiled_offset(Format::kHalf, sorted.rows, tile_row, at / kStep, at % kStep * sizeof(Half)), halves);
    if (!kHot && kIntegers != Format::kLimbs && call.scales.any_linear) {
      const float sum = block_sum(halves);
      if (lane == 0) call.activated_sums[position * call.width_blocks() + at / kBlock] = sum;
    }
  }
}

// `index` counts from the chunk's first position.
template <class Results, int kBatch, Format kIntegers, bool kPlain>
__device__ __forceinline__ void activate_position(const Call& call, int chunk, int index, float* peaks) {
  if (call.method == Method::kStream) {
    clear_output(call, index);
  } else {
    // The whole row leaves memory at once, while registers can hold only a part.
    const int bytes = call.width / 2 * sizeof(Results);
    for (int byte = threadIdx.x * kLineBytes; byte < bytes; byte += blockDim.x * kLineBytes) {
      prefetch_line(static_cast<const uint8_t*>(call.projected) + int64_t(index) * bytes + byte);
    }
  }
  const int position = chunk * call.chunk_routes + index, readable = min(position, call.routes - 1);
  const SortedRoute sorted = call.plan.sorted[readable];
  const int row = call.plan.input_rows[readable] - call.first_row(chunk);
  if (!is_in_chunk(call, position, chunk)) return;
  if (sorted.kind == TileKind::kHot)
    activate_route<true, Results, kBatch, kIntegers, kPlain>(call, sorted, position, index, row, peaks);
  else activate_route<false, Results, kBatch, kIntegers, kPlain>(call, sorted, position, index, row, peaks);
}

template <class Results, int kBatch, Format kIntegers, bool kPlain>
__global__ void __launch_bounds__(kMaxWarps* kWarp, resident_by_card(4, 2))
    activate_kernel(const __grid_constant__ Call call, int chunk) {
  __shared__ float peaks[kIntegers == Format::kInt8 ? kMaxWarps * kWarp : kMaxWarps];
  pdl_release();
  for_each_live_row(call, call.chunk_capacity(), [&](int index) LAGUNA_INLINED {
    activate_position<Results, kBatch, kIntegers, kPlain>(call, chunk, index, peaks);
  });
  pdl_wait();
}

template <class Results, int kBatch, Format kIntegers, bool kPlain>
void launch_activate(const Call& call, int chunk, cudaStream_t stream) {
  // A small batch fills the chip by sharing each row between warps. Each warp has a cost of its own.
  const int blocks = call.width_blocks(), wanted_warps = 32 * call.card.multiprocessors;
  const int rows = call.row_blocks(call.chunk_capacity()), warps = max(ceil_div(wanted_warps, rows), blocks / 8);
  const Grid grid{dim3(rows), min(warps, min(kMaxWarps, ceil_div(blocks, kBatch))) * kWarp,
                  call.width * int(sizeof(float))};
  launch(activate_kernel<Results, kBatch, kIntegers, kPlain>, grid, stream, call, chunk);
}

template <Format kIntegers, bool kPlain>
void launch_streamed(const Call& call, cudaStream_t stream) {
  if constexpr (kPlain) {
    if (call.expected_routes * kMaxWarps > 32 * call.card.multiprocessors)
      return launch_activate<float4, 2, kIntegers, kPlain>(call, 0, stream);
  }
  launch_activate<float4, 1, kIntegers, kPlain>(call, 0, stream);
}

template <bool kPlain>
void launch_for_format(const Call& call, int chunk, cudaStream_t stream) {
  if (call.int8) launch_activate<uint2, 2, Format::kInt8, kPlain>(call, chunk, stream);
  else if (call.method != Method::kStream) launch_activate<uint2, 2, Format::kHalf, kPlain>(call, chunk, stream);
  else if (call.scales.any_linear) launch_streamed<Format::kLimbs, kPlain>(call, stream);
  else launch_streamed<Format::kHalf, kPlain>(call, stream);
}

}  // namespace

void activate(const Call& call, int chunk, cudaStream_t stream) {
  if (call.activation.is_swiglu() && !call.has_biases()) launch_for_format<true>(call, chunk, stream);
  else launch_for_format<false>(call, chunk, stream);
}

}  // namespace laguna
