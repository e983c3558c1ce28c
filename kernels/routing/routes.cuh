// Questions about a route that several kernels ask.
#pragma once

#include "call.h"
#include "numbers.cuh"

namespace laguna {

__device__ __forceinline__ int live_routes(const Call& call) {
  return call.live_routes ? min(*call.live_routes, call.routes) : call.routes;
}

// Calls `body` with this thread block's share of up to `rows` rows. Without padding that is one.
template <class Body>
__device__ __forceinline__ void for_each_live_row(const Call& call, int rows, Body body) {
  const int end = min(rows, live_routes(call));
#pragma unroll 1
  for (int row = blockIdx.x; row < end; row += gridDim.x) {
    if (row != blockIdx.x) __syncthreads();
    body(row);
  }
}

// The expert that a route needs, or -1 if it adds nothing.
__device__ __forceinline__ int routed_expert(const Call& call, int route) {
  const int64_t id =
      call.ids_are_int64 ? static_cast<const int64_t*>(call.ids)[route] : static_cast<const int*>(call.ids)[route];
  const bool weighted = call.router_weights[route] != 0;
  return weighted && id >= 0 && id < call.experts ? int(id) : -1;
}

// The last call's weights have pushed the tables out of L2, and each miss would delay the next load.
__device__ __forceinline__ void prefetch_tables(const Tier& tier, int experts, int thread, int threads) {
#pragma unroll 1
  for (int slice = thread * 4; slice < tier.slot_count * tier.slices; slice += threads * 4) {
    prefetch_line(tier.spans + slice);
    prefetch_line(tier.offsets + slice * kProjections);
    prefetch_line(tier.codecs + slice * kProjections);
    prefetch_line(tier.multipliers + slice * kProjections);
  }
  if (tier.slots && thread * 16 < experts) prefetch_line(tier.slots + thread * 16);
}

__device__ __forceinline__ bool is_in_chunk(const Call& call, int position, int chunk) {
  return position >= call.plan.chunk_starts[chunk].position && position < call.plan.chunk_starts[chunk + 1].position;
}

}  // namespace laguna
