// Gathers the routes' rows as the inputs of gate and up. For a tail expert they are multiplied by
// suh and rotated, once for each of its matrices.
//
// A warp takes one block of channels for a few consecutive positions, and keeps suh in registers.
#include "call.h"
#include "rotation.cuh"

namespace laguna {
namespace {

constexpr int kWarps = 4;
constexpr int kMaxWarpRows = 16;
constexpr int kBatch = 4;  // rows that a warp loads before it uses any

// One block of some of a tile's rows. Lane `first_lane + r` knows which row of x is the r-th.
struct Gather {
  const Half* source;
  int hidden, x_row, first_lane, count;

  template <class Use>
  __device__ __forceinline__ void for_each_row(Use use) const {
    for (int first = 0; first < count; first += kBatch) {
      uint2 values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = __shfl_sync(kAllLanes, x_row, first_lane + min(first + i, count - 1));
        values[i] = load<uint2>(source + int64_t(row) * hidden);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < count) use(first + i, values[i]);
      }
    }
  }
};

// kParts matrices are rotated from one load of x.
template <int kParts>
__device__ __forceinline__ void stage_rows(const Call& call, const Seat& seat, const Gather& gather, uint8_t* tile,
                                           int first_row, int channel) {
  const auto offset = [&](int row) { return staged_offset(seat.rows, first_row + row, channel); };
  if (seat.hot) return gather.for_each_row([&](int row, uint2 values) { store_streaming(tile + offset(row), values); });

  const Rotation<false> rotate(threadIdx.x % kWarp);
  const Half* suh = call.scales.gate_up_in + int64_t(seat.slot) * call.staged_stride() + channel;
  const unsigned part_bytes = seat.rows * call.hidden * sizeof(Half);
  for (int first = 0; first < 2 * call.slices; first += kParts, tile += kParts * part_bytes) {
    uint2 factors[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part) factors[part] = load<uint2>(suh + (first + part) * call.hidden);
    gather.for_each_row([&](int row, uint2 values) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const uint2 scaled{multiply_halves(values.x, factors[part].x), multiply_halves(values.y, factors[part].y)};
        store_streaming(tile + (part * part_bytes + offset(row)), to_halves(rotate.finely(scaled)));
      }
    });
  }
}

// The streaming kernel splits sums between warps, which add into these rows.
__device__ void clear_projections(const Call& call, int begin, int end, int block) {
  float4* rows = static_cast<float4*>(call.projected) + int64_t(begin) * (call.width / 2);
  for (int i = block * kWarp + threadIdx.x % kWarp; i < (end - begin) * (call.width / 2); i += call.hidden / kBlock * kWarp) {
    rows[i] = float4{};
  }
}

template <int kParts>
__global__ void __launch_bounds__(kWarps* kWarp, 7)
    stage_kernel(const __grid_constant__ Call call, int chunk, int warp_rows) {
  // In this order, every later kernel may read the plan before it waits.
  await_predecessor();
  release_successor();
  const int lane = threadIdx.x % kWarp, block = blockIdx.y, channel = block * kBlock + 4 * lane;
  const int base = chunk * call.chunk_routes, first = base + (blockIdx.x * kWarps + threadIdx.x / kWarp) * warp_rows;
  const int route = call.plan.seats[min(first + min(lane, warp_rows - 1), call.routes - 1)].route;
  const int begin = max(first, call.plan.marks[chunk].position);
  const int end = min(first + warp_rows, call.plan.marks[chunk + 1].position);
  if (begin >= end) return;
  if (call.method == Method::kStream) clear_projections(call, begin, end, block);

  const int x_row = route / call.top_k;
  for (int position = begin; position < end;) {
    const Seat seat = call.plan.seats[position];
    const int count = min(end, seat.first + seat.rows) - position;
    const Gather gather{call.scaled + channel, call.hidden, x_row, position - first, count};
    uint8_t* tile = reinterpret_cast<uint8_t*>(call.staged + int64_t(seat.first - base) * call.staged_stride());
    stage_rows<kParts>(call, seat, gather, tile, position - seat.first, channel);
    position += count;
  }
  if (block == 0 && first + lane >= begin && first + lane < end) {
    const float weight = call.weight_on_input ? call.router_weights[route] : 1.0f;
    call.input_factors[first + lane] = call.row_factors[x_row] * inverse_headroom(call.hidden) * weight;
  }
}

}  // namespace

void stage_inputs(const Call& call, int chunk, cudaStream_t stream) {
  // As many rows a warp as still fill the chip.
  const int blocks = call.hidden / kBlock, wanted_warps = 28 * call.multiprocessors;
  const int warp_rows = min(kMaxWarpRows, ceil_div(call.chunk_capacity() * blocks, wanted_warps));
  // All positions of a few channels run together, so that the rows of x are gathered from L2.
  const Grid grid{dim3(ceil_div(call.chunk_capacity(), kWarps * warp_rows), blocks), kWarps * kWarp};
  launch(call.slices % 2 == 0 ? stage_kernel<4> : stage_kernel<2>, grid, stream, call, chunk, warp_rows);
}

}  // namespace laguna
