// Gathers the routes' rows into tiles, as the inputs of gate and up. For a tail expert they are
// multiplied by suh and rotated, once for each of its matrices.
//
// A warp takes one block of channels for a few consecutive positions, and keeps suh in registers.
#include "call.h"
#include "rotation.cuh"
#include "routing/inputs.cuh"

namespace laguna {
namespace {

constexpr int kWarps = 4;
constexpr int kMaxWarpRows = 16;
constexpr int kBatch = 4;  // rows that a warp loads before it uses any

// One block of some of a tile's rows. Lane `first_lane + r` knows which token is the r-th.
struct Gather {
  const Half* source;
  int hidden, token, first_lane, count;

  template <class Use>
  __device__ __forceinline__ void for_each_row(Use use) const {
    for (int first = 0; first < count; first += kBatch) {
      uint2 values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = __shfl_sync(kAllLanes, token, first_lane + min(first + i, count - 1));
        values[i] = load<uint2>(source + int64_t(row) * hidden);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < count) use(first + i, values[i]);
      }
    }
  }
};

// kCopies are rotated from one load of x. `place` is the first row's among the chunk's.
template <int kCopies, bool kWithSums>
__device__ __forceinline__ void stage_block(const Call& call, const SortedRoute& sorted, const Gather& gather,
                                            int place, int first_row, int channel) {
  const int lane = threadIdx.x % kWarp, copies = call.route_copies(), blocks = call.hidden_blocks();
  uint8_t* tile = call.tile_inputs + int64_t(place - first_row) * copies * blocks * kInputBlockBytes;
  const auto offset = [&](int row) {
    return tiled_offset(Format::kHalf, sorted.rows, first_row + row, unsigned(channel) / kStep,
                        unsigned(channel) % kStep * sizeof(Half));
  };
  if (sorted.kind == TileKind::kHot)
    return gather.for_each_row([&](int row, uint2 values) { store_streaming(tile + offset(row), values); });

  const Rotation<false> rotate(lane);
  const Half* suh = call.scales.gate_up_in + int64_t(sorted.slot) * copies * call.hidden + channel;
  const unsigned copy_bytes = sorted.rows * call.hidden * sizeof(Half);
  for (int first = 0; first < copies; first += kCopies, tile += kCopies * copy_bytes) {
    uint2 factors[kCopies];
    float sums[kCopies] = {};  // lane r keeps row r's
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy) factors[copy] = load<uint2>(suh + (first + copy) * call.hidden);
    gather.for_each_row([&](int row, uint2 values) {
#pragma unroll
      for (int copy = 0; copy < kCopies; ++copy) {
        const uint2 scaled{multiply_halves(values.x, factors[copy].x), multiply_halves(values.y, factors[copy].y)};
        const uint2 rotated = to_halves(rotate.compensated(scaled));
        store_streaming(tile + (copy * copy_bytes + offset(row)), rotated);
        if constexpr (kWithSums) {
          const float sum = warp_sum(rotated);
          if (lane == row) sums[copy] = sum;
        }
      }
    });
    if (kWithSums && lane < gather.count) {
#pragma unroll
      for (int copy = 0; copy < kCopies; ++copy)
        call.input_sums[(int64_t(place + lane) * copies + first + copy) * blocks + channel / kBlock] = sums[copy];
    }
  }
}

template <int kCopies, bool kWithSums>
__global__ void __launch_bounds__(kWarps* kWarp, resident_by_card(7, 6))
    stage_tiles_kernel(const __grid_constant__ Call call, int chunk, int warp_rows) {
  // In this order, every later kernel may read the plan before it waits.
  pdl_wait();
  pdl_release();
  const int lane = threadIdx.x % kWarp, channel = blockIdx.y * kBlock + 4 * lane;
  const int base = chunk * call.chunk_routes, first = base + (blockIdx.x * kWarps + threadIdx.x / kWarp) * warp_rows;
  const int token = call.plan.input_rows[min(first + min(lane, warp_rows - 1), call.routes - 1)];
  const int begin = max(first, call.plan.chunk_starts[chunk].position);
  const int end = min(first + warp_rows, call.plan.chunk_starts[chunk + 1].position);
  for (int position = begin; position < end;) {
    const SortedRoute sorted = call.plan.sorted[position];
    const int count = min(end, sorted.first + sorted.rows) - position;
    const Gather gather{reinterpret_cast<const Half*>(call.rows) + channel, call.hidden, token, position - first,
                        count};
    stage_block<kCopies, kWithSums>(call, sorted, gather, position - base, position - sorted.first, channel);
    position += count;
  }
}

}  // namespace

void stage_tiles(const Call& call, int chunk, cudaStream_t stream) {
  // As many rows a warp as still fill the chip.
  const int blocks = call.hidden_blocks(), wanted_warps = 28 * call.card.multiprocessors;
  const int warp_rows = min(kMaxWarpRows, ceil_div(call.row_blocks(call.chunk_capacity()) * blocks, wanted_warps));
  // All positions of a few channels run together, so that the rows of x are gathered from L2.
  const Grid grid{dim3(ceil_div(call.chunk_capacity(), kWarps * warp_rows), blocks), kWarps * kWarp};
  const auto kernel = call.scales.any_linear      ? stage_tiles_kernel<2, true>
                      : call.tail.slices % 2 == 0 ? stage_tiles_kernel<4, false>
                                                  : stage_tiles_kernel<2, false>;
  launch(kernel, grid, stream, call, chunk, warp_rows);
}

}  // namespace laguna
