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
// Streaming's results are fp32, and take more registers.
template <class Results>
constexpr int kResident = resident_by_card(sizeof(Results) == sizeof(uint2) ? 4 : 3, 2);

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

  __device__ int owner_of(int block) const {
    return __ffs(__ballot_sync(kAllLanes, unsigned(block - span.first) < unsigned(span.blocks))) - 1;
  }

  __device__ int end_of(int slice) const { return __shfl_sync(kAllLanes, span.first + span.blocks, slice); }
};

// A lane's four channels of one block. `Results` is four results.
template <class Results>
struct Channels {
  Results results[2];
  uint2 svh[2], suh;
};

// Walks a position's blocks. Indexing each anew would take as many instructions as the activation.
template <bool kHot, class Results>
class ChannelReader {
 public:
  __device__ ChannelReader(const Call& call, int slot, int index, int block, int lane) {
    const int quads = call.width / 4, quad = block * kWarp + lane;
    results_ = static_cast<const Results*>(call.projected) + int64_t(index) * 2 * quads + 2 * quad - lane;
    if constexpr (kHot) return;
    svh_[kGate] = reinterpret_cast<const uint2*>(call.scales.gate_up_out) + 2 * slot * quads + quad;
    svh_[kUp] = svh_[kGate] + quads;
    suh_ = reinterpret_cast<const uint2*>(call.scales.down_in) + slot * quads + quad;
  }

  __device__ void read(Channels<Results>& channels, bool gated) {
    channels.results[kGate] = results_[0];
    if (gated) channels.results[kUp] = results_[kWarp];
    results_ += 2 * kWarp;
    if constexpr (kHot) return;
    channels.svh[kGate] = *svh_[kGate], channels.svh[kUp] = *svh_[kUp], channels.suh = *suh_;
    svh_[kGate] += kWarp, svh_[kUp] += kWarp, suh_ += kWarp;
  }

 private:
  const Results* results_;
  const uint2 *svh_[2], *suh_;
};

// Each warp takes `warp_blocks` consecutive blocks. kIntegers is the format of linear codebooks' inputs.
// An integer format is rotated before its peak is found, and fp16 after.
// kPlain is for gated SiLU without biases, which then pays nothing for the other kinds.
template <bool kHot, class Results, Format kIntegers, bool kPlain>
__device__ __forceinline__ void activate_route(const Call& call, const SortedRoute& sorted, int position, int index,
                                               int row, int warp_blocks, float* peaks) {
  // int8 rounds by the peak, so there each slice has its own, as in the reference.
  constexpr bool kPeakBySlice = kIntegers == Format::kInt8;
  const int lane = threadIdx.x % kWarp, begin = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0) * warp_blocks;
  const Slices<kHot, kIntegers != Format::kHalf> slices(call, sorted.slot, lane);
  const bool integers =
      !kHot && (kIntegers == Format::kLimbs || (kIntegers == Format::kInt8 && sorted.kind == TileKind::kTailInt8));
  const auto is_integer = [&](int slice) { return integers && __shfl_sync(kAllLanes, slices.down_book, slice); };
  const float weight = call.router_weights[sorted.route];
  const float4* biases = reinterpret_cast<const float4*>((kHot ? call.hot : call.tail).gate_up_biases);
  const bool gated = kPlain || call.activation.gated;
  float* values = reinterpret_cast<float*>(shared_memory());
  const float common_factor =
      call.gate_up_headroom * (kHot ? 1 : kRotationPairGain) * (call.weight_on_input ? weight : 1.0f);
  const Rotation<true> rotate_results = Rotation<true>(lane).settle();
  ChannelReader<kHot, Results> reader(call, sorted.slot, index, begin, lane);
  Channels<Results> next;
  const int end = min(begin + warp_blocks, __reduce_add_sync(kAllLanes, slices.span.blocks));
  float peak = 0, own_factors[2];
  pdl_wait();
  if (begin < end) {
    reader.read(next, gated);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      own_factors[i] =
          call.row_factors[row * call.row_copies() + slices.copies[i]] * slices.multipliers[i] * common_factor;
    }
  }

#pragma unroll 1
  for (int block = begin; block < end;) {
    const int slice = slices.owner_of(block), slice_end = min(end, slices.end_of(slice));
    const float factors[2] = {__shfl_sync(kAllLanes, own_factors[kGate], slice),
                              __shfl_sync(kAllLanes, own_factors[kUp], slice)};
    const bool is_rotated = is_integer(slice);
#pragma unroll 1
    do {
      const Channels<Results> channels = next;
      if (block + 1 < end) reader.read(next, gated);
      const auto true_value = [&](int matrix) {
        if constexpr (kHot) return as_floats(channels.results[matrix]) * factors[matrix];
        else
          return rotate_results.compensated(as_halves(channels.results[matrix])) * from_halves(channels.svh[matrix]) *
                 factors[matrix];
      };
      float4 gate = true_value(kGate), up = gated ? true_value(kUp) : gate;
      if (!kPlain && biases) {
        const float4* own = biases + int64_t(sorted.slot) * call.width / 2 + block * kWarp + lane;
        gate = gate + own[0], up = up + own[call.width / 4];
      }
      float4 value = activated<kPlain>(call.activation, gate, up);
      if constexpr (!kHot) value = value * from_halves(channels.suh);
      if (is_rotated) value = rotate_exactly(value, lane);
      if constexpr (kPeakBySlice) {
        const float block_peak = warp_peak(peak_of(value));
        if (lane == slice) peak = larger(peak, block_peak);
      } else {
        peak = larger(peak, peak_of(value));
      }
      store(values + block * kBlock + 4 * lane, value);
    } while (++block < slice_end);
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
  const Rotation<false> rotate_inputs = Rotation<false>(lane).settle();
  uint8_t* tile = call.activated + int64_t(sorted.first) * call.width_blocks() * kInputBlockBytes;
  const unsigned tile_row = position - sorted.first, block_bytes = sorted.rows * kInputBlockBytes;
  uint8_t* target =
      tile + begin * block_bytes +
      tiled_offset(Format::kHalf, sorted.rows, tile_row, 4 * lane / kStep, 4 * lane % kStep * sizeof(Half));
  const bool has_sums = !kHot && kIntegers != Format::kLimbs && call.scales.any_linear;
  float* sum = call.activated_sums + position * call.width_blocks() + begin;
#pragma unroll 1
  for (int block = begin; block < end; ++block, target += block_bytes, ++sum) {
    const float* own = values + block * kBlock;
    int slice = 0;
    float apply = scale.apply;
    if constexpr (kIntegers != Format::kHalf) {
      slice = slices.owner_of(block);
      apply = __shfl_sync(kAllLanes, apply, slice);
    }
    if (is_integer(slice)) {
      // A slice starts where it would in fp16.
      const unsigned first = __shfl_sync(kAllLanes, slices.span.first, slice);
      const unsigned step = (block - first) * kBlockSteps + 4 * lane / kStep;
      const int book = kIntegers == Format::kLimbs ? __shfl_sync(kAllLanes, slices.down_book, slice) : 0;
      store_integers(kIntegers, book, staged_values(own, kIntegers, 4 * lane) * apply, 4 * lane,
                     call.activated_plane_bytes(), [&](int byte) {
                       return tile + first * block_bytes + tiled_offset(kIntegers, sorted.rows, tile_row, step, byte);
                     });
      continue;
    }
    uint2 halves = to_halves(staged_values(own, Format::kHalf, 4 * lane) * apply);
    if constexpr (!kHot) halves = to_halves(rotate_inputs(halves));
    store(target, halves);
    if (has_sums) {
      const float total = warp_sum(halves);
      if (lane == 0) *sum = total;
    }
  }
}

// `index` counts from the chunk's first position.
template <class Results, Format kIntegers, bool kPlain>
__device__ __forceinline__ void activate_position(const Call& call, int chunk, int index, int warp_blocks,
                                                  float* peaks) {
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
    activate_route<true, Results, kIntegers, kPlain>(call, sorted, position, index, row, warp_blocks, peaks);
  else activate_route<false, Results, kIntegers, kPlain>(call, sorted, position, index, row, warp_blocks, peaks);
}

template <class Results, Format kIntegers, bool kPlain>
__global__ void __launch_bounds__(kMaxWarps* kWarp, kResident<Results>)
    activate_kernel(const __grid_constant__ Call call, int chunk, int warp_blocks) {
  __shared__ float peaks[kIntegers == Format::kInt8 ? kMaxWarps * kWarp : kMaxWarps];
  pdl_release();
  for_each_live_row(call, call.chunk_capacity(), [&](int index) LAGUNA_INLINED {
    activate_position<Results, kIntegers, kPlain>(call, chunk, index, warp_blocks, peaks);
  });
  pdl_wait();
}

template <class Results, Format kIntegers, bool kPlain>
void launch_activate(const Call& call, int chunk, cudaStream_t stream) {
  // A small batch fills the chip by sharing each row between warps. Each warp has a cost of its own.
  const int blocks = call.width_blocks(), wanted_warps = kResident<Results> * kMaxWarps * call.card.multiprocessors;
  const int rows = call.row_blocks(call.chunk_capacity()), warps = max(ceil_div(wanted_warps, rows), blocks / 8);
  const int warp_blocks = ceil_div(blocks, min(warps, kMaxWarps));
  const Grid grid{dim3(rows), ceil_div(blocks, warp_blocks) * kWarp, call.width * int(sizeof(float))};
  launch(activate_kernel<Results, kIntegers, kPlain>, grid, stream, call, chunk, warp_blocks);
}

template <bool kPlain>
void launch_for_format(const Call& call, int chunk, cudaStream_t stream) {
  if (call.int8) launch_activate<uint2, Format::kInt8, kPlain>(call, chunk, stream);
  else if (call.method != Method::kStream) launch_activate<uint2, Format::kHalf, kPlain>(call, chunk, stream);
  else if (call.scales.any_linear) launch_activate<float4, Format::kLimbs, kPlain>(call, chunk, stream);
  else launch_activate<float4, Format::kHalf, kPlain>(call, chunk, stream);
}

}  // namespace

void activate(const Call& call, int chunk, cudaStream_t stream) {
  if (call.is_plain()) launch_for_format<true>(call, chunk, stream);
  else launch_for_format<false>(call, chunk, stream);
}

}  // namespace laguna
