// Sorts the routes by expert, and cuts each expert's run into tiles.
//
// Each thread block, a "planner", places its own share of the routes. One alone counts them itself;
// several need a first kernel to count every share.
#include "call.h"
#include "routing/routes.cuh"

namespace laguna {
namespace {

constexpr int kThreads = 512;
constexpr int kLoneRoutes = 2048;  // up to here, a second kernel costs more than it saves
constexpr int kBatch = 2;          // routes that a thread loads before it uses any

// The run that a route joins, or -1 if it adds nothing.
__device__ int run_of(const Call& call, int route) {
  const int expert = routed_expert(call, route);
  return expert >= 0 && call.int8 && call.plan.massive[route / call.top_k] ? call.experts + expert : expert;
}

template <class Visit>
__device__ void for_each_route(const Call& call, Visit visit) {
  const int routes = live_routes(call);
  for (int first = blockIdx.x * kBatch * kThreads + threadIdx.x; first < routes;
       first += gridDim.x * kBatch * kThreads) {
    int runs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) runs[i] = first + i * kThreads < routes ? run_of(call, first + i * kThreads) : -1;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int route = first + i * kThreads;
      if (route < routes) visit(route, runs[i]);
    }
  }
}

__device__ ChunkStart operator+(ChunkStart a, ChunkStart b) { return {a.tile + b.tile, a.position + b.position}; }

// Returns `total` plus the sizes of all earlier threads, and adds every size to `total`.
__device__ ChunkStart allocate(ChunkStart size, ChunkStart& total) {
  __shared__ ChunkStart warp_sums[kThreads / kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const ChunkStart through_lane{warp_inclusive_sum(size.tile, lane), warp_inclusive_sum(size.position, lane)};
  if (lane == kWarp - 1) warp_sums[warp] = through_lane;
  __syncthreads();
  const ChunkStart sum = lane < kThreads / kWarp ? warp_sums[lane] : ChunkStart{};
  const auto sum_of = [&](bool counted) {
    return ChunkStart{__reduce_add_sync(kAllLanes, counted ? sum.tile : 0),
                      __reduce_add_sync(kAllLanes, counted ? sum.position : 0)};
  };
  const ChunkStart start = total + sum_of(lane < warp) + through_lane + ChunkStart{-size.tile, -size.position};
  total = total + sum_of(true);
  __syncthreads();
  return start;
}

// An expert's run of positions.
struct Run {
  int count, placed, slot, first;
  int16_t tile_rows;
  TileKind kind;
};

// Tiles of equal height waste the fewest MMAs, if the GEMM kernel has that height.
__device__ int even_height(const Call& call, int count, int tiles) {
  const int step = call.method == Method::kTiled || call.int8 ? 2 * kGroupRows : kGroupRows;
  return min(call.tile_rows, ceil_div(ceil_div(count, tiles), step) * step);
}

__device__ void write_tiles(const Call& call, const Run& run, int first_tile) {
  for (int done = 0, tile = first_tile; done < run.count; done += run.tile_rows, ++tile) {
    const int first = run.first + done, end = first + min(run.tile_rows, run.count - done);
    call.plan.tiles[tile] = {run.slot, first, end - first, run.kind};
    const int next_chunk = first / call.chunk_routes + 1;
    if (next_chunk < call.chunks && end >= next_chunk * call.chunk_routes)
      call.plan.chunk_starts[next_chunk] = {tile + 1, end};
  }
}

// The chunk starts that no tile crosses, and the work counters.
__device__ void write_ends(const Call& call, ChunkStart total) {
  for (int chunk = threadIdx.x; chunk <= call.chunks; chunk += kThreads) {
    if (chunk == 0) call.plan.chunk_starts[0] = {};
    else if (chunk == call.chunks || chunk * call.chunk_routes > total.position) call.plan.chunk_starts[chunk] = total;
  }
  if (threadIdx.x == 0) call.plan.class_starts[kTailTiles] = 0, call.plan.class_starts[kTileClasses] = total.tile;
  for (int i = threadIdx.x; i < call.chunks + call.windows; i += kThreads) call.plan.work_counters[i] = 0;
}

// Counts this planner's routes into a run for each expert.
__device__ void count_share(const Call& call, Run* runs) {
  __syncthreads();
  for_each_route(call, [&](int, int index) {
    if (index >= 0 && runs[index].slot >= 0) atomicAdd(&runs[index].count, 1);
  });
  __syncthreads();
}

// The tail's and then the hot tier's. They follow the runs in shared memory.
__device__ int16_t* experts_by_slot(const Call& call, Run* runs) {
  return reinterpret_cast<int16_t*>(runs + call.runs());
}

__device__ Run* empty_runs(const Call& call) {
  Run* runs = reinterpret_cast<Run*>(shared_memory());
  for (int index = threadIdx.x; index < call.runs(); index += kThreads) {
    const bool massive = index >= call.experts;
    const int expert = massive ? index - call.experts : index;
    const int hot_slot = call.hot.slots ? call.hot.slots[expert] : -1;
    const int tail_slot = call.tail.slots ? call.tail.slots[expert] : -1;
    const TileKind kind = hot_slot >= 0           ? TileKind::kHot
                          : call.int8 && !massive ? TileKind::kTailInt8
                                                  : TileKind::kTail;
    runs[index] = {0, 0, max(hot_slot, tail_slot), 0, 0, kind};
    if (!massive && runs[index].slot >= 0)
      experts_by_slot(call, runs)[hot_slot >= 0 ? call.tail.slot_count + hot_slot : tail_slot] = expert;
  }
  return runs;
}

// Earlier planners fill the first positions of each run.
__device__ void sum_shares(const Call& call, Run* runs) {
  pdl_wait();
  for (int index = threadIdx.x; index < call.runs(); index += kThreads) {
    int count = 0, placed = 0;
#pragma unroll 16
    for (unsigned planner = 0; planner < gridDim.x; ++planner) {
      const int share = call.plan.counts[planner * call.runs() + index];
      count += share;
      placed += planner < blockIdx.x ? share : 0;
    }
    runs[index].count = count;
    runs[index].placed = placed;
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads) count_kernel(const __grid_constant__ Call call) {
  pdl_wait();
  pdl_release();
  Run* runs = empty_runs(call);
  count_share(call, runs);
  for (int index = threadIdx.x; index < call.runs(); index += kThreads) {
    call.plan.counts[blockIdx.x * call.runs() + index] = runs[index].count;
  }
}

__global__ void __launch_bounds__(kThreads) plan_kernel(const __grid_constant__ Call call) {
  if (gridDim.x == 1) pdl_wait();
  pdl_release();
  Run* runs = empty_runs(call);
  if (gridDim.x == 1) count_share(call, runs);
  else sum_shares(call, runs);

  // The scan goes by class and slot, so that tiles which run the same code are neighbours. A tail
  // run has an entry in both of its classes, and uses one of them.
  const int shift = call.int8, tail_entries = call.tail.slot_count << shift;
  const bool has_fuller = call.method == Method::kStream && call.scales.any_linear;
  const int first_hot = tail_entries << has_fuller, entries = first_hot + (call.hot.slot_count << shift);
  ChunkStart total{};
  for (int base = 0; base < entries; base += kThreads) {
    const int entry = base + threadIdx.x;
    const bool hot = entry >= first_hot, fuller = !hot && entry >= tail_entries;
    const int place = min(entry, entries - 1) - (hot || fuller ? first_hot - tail_entries : 0);
    Run& run = runs[experts_by_slot(call, runs)[place >> shift] + (place & shift) * call.experts];
    const bool is_own = hot ? entry < entries : fuller == (has_fuller && call.is_fuller(run.slot, run.count));
    const int count = is_own ? run.count : 0, tiles = ceil_div(count, call.tile_rows);
    const ChunkStart start = allocate({tiles, count}, total);
    if (blockIdx.x == 0 && entry == max(tail_entries - 1, 0))
      call.plan.class_starts[kFullerTailTiles] = hot ? 0 : start.tile + tiles;
    if (blockIdx.x == 0 && entry == max(first_hot - 1, 0))
      call.plan.class_starts[kHotTiles] = hot ? 0 : start.tile + tiles;
    if (count == 0) continue;
    run.first = start.position;
    run.tile_rows = even_height(call, count, tiles);
    if (blockIdx.x == 0) write_tiles(call, run, start.tile);
  }
  if (blockIdx.x == 0) write_ends(call, total);
  __syncthreads();

  for_each_route(call, [&](int route, int index) {
    int position = -1;
    if (index >= 0 && runs[index].slot >= 0) {
      Run& run = runs[index];
      const int rank = atomicAdd(&run.placed, 1), before = rank - rank % run.tile_rows;
      const int16_t rows = min(run.tile_rows, run.count - before);
      position = run.first + rank;
      call.plan.sorted[position] = {route, run.slot, run.first + before, rows, run.kind};
      call.plan.input_rows[position] = call.input_row(route, position);
    }
    call.plan.positions[route] = position;
  });
}

}  // namespace

void plan_routes(const Call& call, cudaStream_t stream) {
  const int planners = call.expected_routes <= kLoneRoutes
                           ? 1
                           : min(Plan::kMaxPlanners, ceil_div(call.expected_routes, kBatch * kThreads));
  const Grid grid{dim3(planners), kThreads, int(call.runs() * sizeof(Run) + call.experts * sizeof(int16_t))};
  if (planners > 1) launch(count_kernel, grid, stream, call);
  launch(plan_kernel, grid, stream, call);
}

}  // namespace laguna
