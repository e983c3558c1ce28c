// Gathers a tile's rows as the inputs of gate and up. For a tail expert they are multiplied by suh
// and rotated, once for each of its matrices.
//
// A warp takes one block of channels for up to 32 rows of a tile, and keeps suh in registers.
#include "call.h"
#include "rotation.cuh"

namespace laguna {
namespace {

constexpr int kWarps = 4;
constexpr int kBatch = 4;  // rows that a warp loads before it uses any

// A warp's rows of one block. Lane r knows which row of x is its r-th.
struct Gather {
  const Half* source;
  int count, x_row, hidden;

  template <class Use>
  __device__ __forceinline__ void for_each_row(Use use) const {
    for (int first = 0; first < count; first += kBatch) {
      uint2 values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        values[i] = load<uint2>(source + int64_t(__shfl_sync(kAllLanes, x_row, first + i)) * hidden);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < count) use(first + i, values[i]);
      }
    }
  }
};

// The streaming kernel splits sums between warps, which add into these rows.
__device__ void clear_projections(const Call& call, const Tile& tile) {
  float4* rows = static_cast<float4*>(call.projected) + int64_t(tile.first) * (call.width / 2);
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < tile.rows * (call.width / 2); i += gridDim.x * blockDim.x) {
    rows[i] = float4{};
  }
}

// kParts matrices are rotated from one load of x.
template <int kParts>
__global__ void __launch_bounds__(kWarps* kWarp, 8) stage_kernel(const __grid_constant__ Call call, int chunk) {
  // In this order, every later kernel may read the plan before it waits.
  await_predecessor();
  release_successor();
  const int lane = threadIdx.x % kWarp, block = blockIdx.x * kWarps + threadIdx.x / kWarp;
  const int groups = ceil_div(call.tile_rows, kWarp), first_row = blockIdx.y % groups * kWarp;
  const int number = call.plan.marks[chunk].tile + blockIdx.y / groups;
  if (number >= call.plan.marks[chunk + 1].tile) return;
  const Tile tile = call.plan.tiles[number];
  if (call.method == Method::kStream) clear_projections(call, tile);
  if (first_row >= tile.rows || block * kBlock >= call.hidden) return;

  const int position = tile.first + min(first_row + lane, tile.rows - 1), channel = block * kBlock + 4 * lane;
  const int route = call.plan.seats[position].route;
  const Gather gather{call.scaled + channel, min(kWarp, tile.rows - first_row), route / call.top_k, call.hidden};
  uint8_t* staged = reinterpret_cast<uint8_t*>(call.staged + int64_t(tile.first - chunk * call.chunk_routes) * call.staged_stride());
  const auto offset = [&](int row) { return staged_offset(tile.rows, first_row + row, channel); };
  if (tile.hot) {
    gather.for_each_row([&](int row, uint2 values) { store(staged + offset(row), values); });
  } else {
    const Rotation<false> rotate(lane);
    const Half* suh = call.scales.gate_up_in + int64_t(tile.slot) * call.staged_stride() + channel;
    for (int first = 0; first < 2 * call.slices; first += kParts) {
      uint2 factors[kParts];
      uint8_t* targets[kParts];
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        factors[part] = load<uint2>(suh + (first + part) * call.hidden);
        targets[part] = staged + (first + part) * tile.rows * call.hidden * sizeof(Half);
      }
      gather.for_each_row([&](int row, uint2 values) {
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          const uint2 scaled{multiply_halves(values.x, factors[part].x), multiply_halves(values.y, factors[part].y)};
          store(targets[part] + offset(row), to_halves(rotate.finely(scaled)));
        }
      });
    }
  }
  if (block == 0 && lane < gather.count) {
    const float weight = call.weight_on_input ? call.router_weights[route] : 1.0f;
    call.input_factors[position] = call.row_factors[gather.x_row] * inverse_headroom(call.hidden) * weight;
  }
}

}  // namespace

void stage_inputs(const Call& call, int chunk, cudaStream_t stream) {
  const int row_groups = call.most_tiles(call.chunk_capacity()) * ceil_div(call.tile_rows, kWarp);
  const Grid grid{dim3(ceil_div(call.hidden / kBlock, kWarps), row_groups), kWarps * kWarp};
  launch(call.slices % 2 == 0 ? stage_kernel<4> : stage_kernel<2>, grid, stream, call, chunk);
}

}  // namespace laguna
