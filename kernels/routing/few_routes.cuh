// The plan of a few streamed routes, by comparing each with all others. It is cheap, and the same
// whoever makes it, so gate and up make their own and fetch weights while the rows are still staged.
#pragma once

#include "routing/routes.cuh"

namespace laguna {

// A thread for each route, and one for each start of a class.
constexpr int kFewRoutesThreads = 4 * kWarp;
static_assert(kFewRoutes % 4 == 0 && kFewRoutes + kTileClasses + 1 <= kFewRoutesThreads);

// A whole thread block calls it, for a layer without linear codebooks.
// `keys` is shared memory; `plan.sorted` may be null.
__device__ __forceinline__ void plan_few_routes(const Call& call, const Plan& plan, uint4 (&keys)[kFewRoutes / 4]) {
  constexpr uint32_t kAbsent = 0xFFFFFFFE;
  const int route = threadIdx.x, routes = live_routes(call);
  const auto publish = [&](uint32_t key) {
    if (route < kFewRoutes) reinterpret_cast<uint32_t*>(keys)[route] = key;
    __syncthreads();
  };
  const auto for_each_key = [&](bool wanted, auto visit) {
#pragma unroll 1
    for (int first = 0; wanted && first < routes; first += 4) {
      const uint4 four = keys[first / 4];
      visit(first, four.x), visit(first + 1, four.y), visit(first + 2, four.z), visit(first + 3, four.w);
    }
  };

  const int expert = route < routes ? routed_expert(call, route) : -1;
  const int hot_slot = expert >= 0 && call.hot.slots ? call.hot.slots[expert] : -1;
  const int slot = max(hot_slot, expert >= 0 && call.tail.slots ? call.tail.slots[expert] : -1);
  publish(slot >= 0 ? expert : kAbsent);
  int count = 0, rank = 0;
  for_each_key(slot >= 0,
               [&](int other, uint32_t key) { count += key == expert, rank += key == expert && other < route; });
  __syncthreads();

  // Keys now order as positions do. The lowest bit marks the first route of a tile.
  const int start_of = route - kFewRoutes;
  const bool finds_start = start_of >= 0 && start_of <= kTileClasses, leads = rank % kStreamRows == 0;
  const int tile_class = hot_slot >= 0 ? kHotTiles : kTailTiles;
  const uint32_t own = finds_start ? start_of << 24 : tile_class << 24 | max(slot, 0) << 1;
  publish(slot >= 0 ? own | leads : kAbsent);
  int position = rank, tile = rank / kStreamRows;
  for_each_key(slot >= 0 || finds_start, [&](int, uint32_t key) { position += key < own, tile += (key < own) & key; });

  if (finds_start) plan.class_starts[start_of] = tile;
  if (start_of == kTileClasses && plan.sorted) plan.chunk_starts[0] = {}, plan.chunk_starts[1] = {tile, position};
  if (slot < 0) return;
  const int first = position - rank % kStreamRows;
  const int16_t rows = min(kStreamRows, count - rank / kStreamRows * kStreamRows);
  const TileKind kind = hot_slot >= 0 ? TileKind::kHot : TileKind::kTail;
  if (leads) plan.tiles[tile] = {slot, first, rows, kind};
  if (plan.sorted) plan.sorted[position] = {route, slot, first, rows, kind};
  plan.input_rows[position] = call.input_row(route, position);
}

}  // namespace laguna
