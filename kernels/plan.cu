// Sorts the routes by expert and cuts each expert's run into tiles, in one thread block.
#include "call.h"
#include "numbers.cuh"

namespace laguna {
namespace {

constexpr int kThreads = 1024;
constexpr int kBatch = 8;  // routes that a thread loads before it uses any

// The expert that a route needs, or -1 if it adds nothing.
__device__ int routed_expert(const Call& call, int route) {
  if (route >= call.routes) return -1;
  const int64_t id = call.ids_are_int64 ? static_cast<const int64_t*>(call.ids)[route]
                                        : static_cast<const int*>(call.ids)[route];
  const bool weighted = call.router_weights[route] != 0;
  return weighted && id >= 0 && id < call.experts ? int(id) : -1;
}

template <class Visit>
__device__ void for_each_route(const Call& call, Visit visit) {
  for (int first = threadIdx.x; first < call.routes; first += kBatch * blockDim.x) {
    int experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) experts[i] = routed_expert(call, first + i * blockDim.x);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int route = first + i * blockDim.x;
      if (route < call.routes) visit(route, experts[i]);
    }
  }
}

__device__ Mark operator+(Mark a, Mark b) { return {a.tile + b.tile, a.position + b.position}; }

__device__ Mark warp_inclusive_sum(Mark value, int lane) {
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const Mark before{__shfl_up_sync(kAllLanes, value.tile, distance),
                      __shfl_up_sync(kAllLanes, value.position, distance)};
    if (lane >= distance) value = value + before;
  }
  return value;
}

// Returns `total` plus the sizes of all earlier threads, and adds every size to `total`.
__device__ Mark allocate(Mark size, Mark& total) {
  __shared__ Mark warp_sums[kThreads / kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const Mark through_lane = warp_inclusive_sum(size, lane);
  if (lane == kWarp - 1) warp_sums[warp] = through_lane;
  __syncthreads();
  const Mark sum = lane < blockDim.x / kWarp ? warp_sums[lane] : Mark{};
  const auto sum_of = [&](bool counted) {
    return Mark{__reduce_add_sync(kAllLanes, counted ? sum.tile : 0),
                __reduce_add_sync(kAllLanes, counted ? sum.position : 0)};
  };
  const Mark start = total + sum_of(lane < warp) + through_lane + Mark{-size.tile, -size.position};
  total = total + sum_of(true);
  __syncthreads();
  return start;
}

// An expert's run of positions.
struct Run {
  int count, seated, slot, hot, first, tile_rows;
};

// Tiles of equal height waste the fewest MMAs. Heights come in steps of 16 rows.
__device__ int even_height(int count, int tiles, int limit) {
  return min(limit, ceil_div(ceil_div(count, tiles), 16) * 16);
}

__device__ void write_tiles(const Call& call, const Run& run, int first_tile) {
  for (int done = 0, tile = first_tile; done < run.count; done += run.tile_rows, ++tile) {
    const int first = run.first + done, end = first + min(run.tile_rows, run.count - done);
    call.plan.tiles[tile] = {run.slot, first, end - first, run.hot};
    const int next_chunk = first / call.chunk_routes + 1;
    if (next_chunk < call.chunks && end >= next_chunk * call.chunk_routes) call.plan.marks[next_chunk] = {tile + 1, end};
  }
}

__global__ void __launch_bounds__(kThreads) plan_kernel(const __grid_constant__ Call call) {
  release_successor();
  Run* runs = reinterpret_cast<Run*>(shared_memory());
  for (int expert = threadIdx.x; expert < call.experts; expert += blockDim.x) {
    const int hot_slot = call.hot.slots ? call.hot.slots[expert] : -1;
    const int tail_slot = call.tail.slots ? call.tail.slots[expert] : -1;
    runs[expert] = {0, 0, max(hot_slot, tail_slot), hot_slot > tail_slot};
  }
  for (int i = threadIdx.x; i < call.chunks + call.windows; i += blockDim.x) call.plan.tickets[i] = 0;
  __syncthreads();
  for_each_route(call, [&](int, int expert) {
    if (expert >= 0 && runs[expert].slot >= 0) atomicAdd(&runs[expert].count, 1);
  });
  __syncthreads();

  // Every expert has an entry in each tier's half of the scan, and uses one of them.
  Mark total{};
  for (int base = 0; base < 2 * call.experts; base += blockDim.x) {
    const int entry = base + threadIdx.x, tier = entry / call.experts;
    Run& run = runs[entry % call.experts];
    const int count = run.hot == tier ? run.count : 0, tiles = ceil_div(count, call.tile_rows);
    const Mark start = allocate({tiles, count}, total);
    if (entry == call.experts) *call.plan.tail_tiles = start.tile;
    if (count == 0) continue;
    run.first = start.position;
    run.tile_rows = even_height(count, tiles, call.tile_rows);
    write_tiles(call, run, start.tile);
  }
  for (int chunk = threadIdx.x; chunk <= call.chunks; chunk += blockDim.x) {
    if (chunk == 0) call.plan.marks[0] = {};
    else if (chunk == call.chunks || chunk * call.chunk_routes > total.position) call.plan.marks[chunk] = total;
  }
  __syncthreads();

  for_each_route(call, [&](int route, int expert) {
    int position = -1;
    if (expert >= 0 && runs[expert].slot >= 0) {
      Run& run = runs[expert];
      const int rank = atomicAdd(&run.seated, 1), before = rank - rank % run.tile_rows;
      const int16_t rows = min(run.tile_rows, run.count - before);
      position = run.first + rank;
      call.plan.seats[position] = {route, run.slot, run.first + before, rows, int16_t(run.hot)};
    }
    call.plan.positions[route] = position;
  });
}

}  // namespace

void plan_routes(const Call& call, cudaStream_t stream) {
  const int threads = min(kThreads, ceil_div(max(call.routes, 2 * call.experts), kWarp) * kWarp);
  // No overlap: an earlier call may still be reading the same workspace.
  launch(plan_kernel, {1, threads, call.experts * int(sizeof(Run)), false}, stream, call);
}

}  // namespace laguna
