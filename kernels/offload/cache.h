// One layer's cache of experts. sglang_laguna/ops/residency/reference.py is its specification.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace laguna {

constexpr int kExpertBits = 12;  // holds any expert's number

struct Transfer {
  int64_t source, target, bytes;
};

enum Total { kHits, kMisses, kFetchedBytes, kTotals };

// sglang_laguna/ops/residency/state.py describes the tensors.
struct Cache {
  int experts, use_score, decay_shift;
  const int *sizes, *entries;
  const int64_t* homes;
  int64_t *places, *addresses, *offsets;
  int* scores;
  Transfer* transfers;
  int* transfer_count;
  int64_t* totals;
  int64_t* host_totals;  // may be null
  int64_t staging;
};

struct Wanted {
  const void* ids;  // null for every expert
  bool ids_are_int64;
  int routes;
  const int* live_routes;  // if not null, the later routes are padding
  bool learns;             // else the cache and the totals stay as they are
};

// Every wanted expert is on the card, at its offsets, before any later kernel of the stream starts.
void fetch_experts(const Cache& cache, const Wanted& wanted, cudaStream_t stream);

}  // namespace laguna
