// Sorts the routes by expert and cuts each expert's run into tiles.
//
// Each thread block, a "planner", seats its own share of the routes. One alone counts them itself;
// several need a first kernel to count every share.
#include "call.h"
#include "numbers.cuh"

namespace laguna {
namespace {

constexpr int kThreads = 512;
constexpr int kBatch = 2;  // routes that a thread loads before it uses any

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
  for (int first = blockIdx.x * kBatch * kThreads + threadIdx.x; first < call.routes; first += gridDim.x * kBatch * kThreads) {
    int experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) experts[i] = routed_expert(call, first + i * kThreads);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int route = first + i * kThreads;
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
  const Mark sum = lane < kThreads / kWarp ? warp_sums[lane] : Mark{};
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

// Tiles of equal height waste the fewest MMAs, if the product kernel has that height.
__device__ int even_height(const Call& call, int count, int tiles) {
  const int step = call.method == Method::kTiled ? 2 * kGroupRows : kGroupRows;
  return min(call.tile_rows, ceil_div(ceil_div(count, tiles), step) * step);
}

__device__ void write_tiles(const Call& call, const Run& run, int first_tile) {
  for (int done = 0, tile = first_tile; done < run.count; done += run.tile_rows, ++tile) {
    const int first = run.first + done, end = first + min(run.tile_rows, run.count - done);
    call.plan.tiles[tile] = {run.slot, first, end - first, run.hot};
    const int next_chunk = first / call.chunk_routes + 1;
    if (next_chunk < call.chunks && end >= next_chunk * call.chunk_routes) call.plan.marks[next_chunk] = {tile + 1, end};
  }
}

// The marks that no tile crosses, and the work counters.
__device__ void write_ends(const Call& call, Mark total) {
  for (int chunk = threadIdx.x; chunk <= call.chunks; chunk += kThreads) {
    if (chunk == 0) call.plan.marks[0] = {};
    else if (chunk == call.chunks || chunk * call.chunk_routes > total.position) call.plan.marks[chunk] = total;
  }
  for (int i = threadIdx.x; i < call.chunks + call.windows; i += kThreads) call.plan.tickets[i] = 0;
}

// Counts this planner's routes into a run for each expert.
__device__ void count_share(const Call& call, Run* runs) {
  __syncthreads();
  for_each_route(call, [&](int, int expert) {
    if (expert >= 0 && runs[expert].slot >= 0) atomicAdd(&runs[expert].count, 1);
  });
  __syncthreads();
}

__device__ Run* empty_runs(const Call& call) {
  Run* runs = reinterpret_cast<Run*>(shared_memory());
  for (int expert = threadIdx.x; expert < call.experts; expert += kThreads) {
    const int hot_slot = call.hot.slots ? call.hot.slots[expert] : -1;
    const int tail_slot = call.tail.slots ? call.tail.slots[expert] : -1;
    runs[expert] = {0, 0, max(hot_slot, tail_slot), hot_slot > tail_slot};
  }
  return runs;
}

// Earlier planners fill the first seats of each run.
__device__ void sum_shares(const Call& call, Run* runs) {
  await_predecessor();
  for (int expert = threadIdx.x; expert < call.experts; expert += kThreads) {
    int count = 0, seated = 0;
#pragma unroll 16
    for (unsigned planner = 0; planner < gridDim.x; ++planner) {
      const int share = call.plan.counts[planner * call.experts + expert];
      count += share;
      seated += planner < blockIdx.x ? share : 0;
    }
    runs[expert].count = count;
    runs[expert].seated = seated;
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads) count_kernel(const __grid_constant__ Call call) {
  release_successor();
  Run* runs = empty_runs(call);
  count_share(call, runs);
  for (int expert = threadIdx.x; expert < call.experts; expert += kThreads) {
    call.plan.counts[blockIdx.x * call.experts + expert] = runs[expert].count;
  }
}

__global__ void __launch_bounds__(kThreads) plan_kernel(const __grid_constant__ Call call) {
  release_successor();
  Run* runs = empty_runs(call);
  if (gridDim.x == 1) count_share(call, runs);
  else sum_shares(call, runs);

  // Every expert has an entry in each tier's half of the scan, and uses one of them.
  Mark total{};
  for (int base = 0; base < 2 * call.experts; base += kThreads) {
    const int entry = base + threadIdx.x, tier = entry / call.experts;
    Run& run = runs[entry % call.experts];
    const int count = run.hot == tier ? run.count : 0, tiles = ceil_div(count, call.tile_rows);
    const Mark start = allocate({tiles, count}, total);
    if (blockIdx.x == 0 && entry == call.experts) *call.plan.tail_tiles = start.tile;
    if (count == 0) continue;
    run.first = start.position;
    run.tile_rows = even_height(call, count, tiles);
    if (blockIdx.x == 0) write_tiles(call, run, start.tile);
  }
  if (blockIdx.x == 0) write_ends(call, total);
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
  const int planners = min(Plan::kMaxPlanners, ceil_div(call.routes, kBatch * kThreads));
  // The first kernel overlaps nothing: an earlier call may still be reading the same workspace.
  Grid grid{dim3(planners), kThreads, call.experts * int(sizeof(Run)), false};
  if (planners > 1) {
    launch(count_kernel, grid, stream, call);
    grid.overlaps = true;
  }
  launch(plan_kernel, grid, stream, call);
}

}  // namespace laguna
