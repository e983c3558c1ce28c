// Questions about a route that several kernels ask.
#pragma once

#include "call.h"
#include "numbers.cuh"

namespace laguna {

// The expert that a route needs, or -1 if it adds nothing.
__device__ __forceinline__ int routed_expert(const Call& call, int route) {
  const int64_t id =
      call.ids_are_int64 ? static_cast<const int64_t*>(call.ids)[route] : static_cast<const int*>(call.ids)[route];
  const bool weighted = call.router_weights[route] != 0;
  return weighted && id >= 0 && id < call.experts ? int(id) : -1;
}

__device__ __forceinline__ bool is_in_chunk(const Call& call, int position, int chunk) {
  return position >= call.plan.chunk_starts[chunk].position && position < call.plan.chunk_starts[chunk + 1].position;
}

}  // namespace laguna
