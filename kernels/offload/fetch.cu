// Two kernels: one thread block decides where the missing experts go, and then several copy them.
#include "layout.h"
#include "offload/cache.h"
#include "platform/device.cuh"

namespace laguna {
namespace {

constexpr int kThreads = 256;
// Enough loads in flight to fill PCIe 5, on few enough multiprocessors to leave a prefill the rest.
constexpr int kCopyBlocks = 32, kLoadsAThread = 4;
constexpr uint32_t kAllLanes = 0xFFFFFFFF, kExpertMask = (1 << kExpertBits) - 1;

enum Status : uint8_t { kIdle, kWanted, kMissing, kEvictable };

// The deciding block's shared memory, by expert.
struct Experts {
  static constexpr int kBytesEach = sizeof(int64_t) + 2 * sizeof(int) + sizeof(Status);

  int64_t* addresses;
  int *sizes, *scores;
  Status* status;

  __device__ explicit Experts(int count)
      : addresses(reinterpret_cast<int64_t*>(shared_memory())),
        sizes(reinterpret_cast<int*>(addresses + count)),
        scores(sizes + count),
        status(reinterpret_cast<Status*>(scores + count)) {}
};

__device__ void mark_wanted(const Cache& cache, const Wanted& wanted, const Experts& experts) {
  for (int expert = threadIdx.x; expert < cache.experts; expert += kThreads)
    experts.status[expert] = wanted.ids ? kIdle : kWanted;
  __syncthreads();
  const int routes = wanted.live_routes ? min(*wanted.live_routes, wanted.routes) : wanted.routes;
  for (int route = threadIdx.x; route < routes; route += kThreads) {
    const int64_t id = wanted.ids_are_int64 ? static_cast<const int64_t*>(wanted.ids)[route]
                                            : static_cast<const int*>(wanted.ids)[route];
    if (id >= 0 && id < cache.experts) experts.status[id] = kWanted;
  }
}

__device__ void score_experts(const Cache& cache, bool adapts, const Experts& experts) {
  for (int expert = threadIdx.x; expert < cache.experts; expert += kThreads) {
    const int64_t place = cache.places[expert], home = cache.homes[expert];
    const int size = cache.sizes[expert];
    const bool is_wanted = experts.status[expert] == kWanted && size > 0;
    int score = cache.scores[expert];
    if (adapts) cache.scores[expert] = score += is_wanted * cache.use_score - (score >> cache.decay_shift);
    experts.addresses[expert] = place ? place : home;
    experts.sizes[expert] = size, experts.scores[expert] = score;
    experts.status[expert] = is_wanted ? (place ? kWanted : kMissing) : place && home ? kEvictable : kIdle;
  }
}

// The evictable expert of this size with the least score, if that is below `score`; else -1.
__device__ int find_victim(const Cache& cache, const Experts& experts, int size, int score) {
  uint32_t least = uint32_t(score) << kExpertBits;
  for (int expert = threadIdx.x; expert < cache.experts; expert += kWarp) {
    const uint32_t key = uint32_t(experts.scores[expert]) << kExpertBits | expert;
    if (experts.status[expert] == kEvictable && experts.sizes[expert] == size && key < least) least = key;
  }
  least = ~__reduce_max_sync(kAllLanes, ~least);
  return int(least >> kExpertBits) < score ? int(least & kExpertMask) : -1;
}

// One warp takes the misses in turn, since each costs the link far more than it costs here.
__device__ void place_misses(const Cache& cache, bool adapts, bool counts, const Experts& experts) {
  int hits = 0, misses = 0;
  int64_t bytes = 0, staged = cache.staging;
  for (int first = 0; first < cache.experts; first += kWarp) {
    const int own = first + threadIdx.x;
    const Status status = own < cache.experts ? experts.status[own] : kIdle;
    hits += __popc(__ballot_sync(kAllLanes, status == kWanted));
    for (uint32_t left = __ballot_sync(kAllLanes, status == kMissing); left; left &= left - 1) {
      const int expert = first + __ffs(left) - 1, size = experts.sizes[expert];
      const int victim = adapts ? find_victim(cache, experts, size, experts.scores[expert]) : -1;
      __syncwarp();
      if (threadIdx.x == 0) {
        const int64_t target = victim < 0 ? staged : experts.addresses[victim];
        cache.transfers[misses] = {experts.addresses[expert], target, size};
        experts.addresses[expert] = target;
        if (victim >= 0) {
          cache.places[expert] = target, cache.places[victim] = 0;
          experts.addresses[victim] = cache.homes[victim], experts.status[victim] = kIdle;
        }
      }
      __syncwarp();
      ++misses, bytes += size, staged += victim < 0 ? size : 0;
    }
  }
  if (threadIdx.x != 0) return;
  *cache.transfer_count = misses;
  if (!counts) return;
  const int64_t totals[kTotals] = {cache.totals[kHits] + adapts * hits, cache.totals[kMisses] + adapts * misses,
                                   cache.totals[kFetchedBytes] + bytes};
  for (int total = 0; total < kTotals; ++total) {
    cache.totals[total] = totals[total];
    if (cache.host_totals) cache.host_totals[total] = totals[total];
  }
}

__device__ void move_offsets(const Cache& cache, const Experts& experts) {
  for (int expert = threadIdx.x; expert < cache.experts; expert += kThreads) {
    const int64_t distance = experts.addresses[expert] - cache.addresses[expert];
    if (distance == 0) continue;
    cache.addresses[expert] += distance;
    for (int entry = cache.entries[2 * expert]; entry < cache.entries[2 * expert + 1]; ++entry)
      cache.offsets[entry] += distance;
  }
}

__global__ void __launch_bounds__(kThreads)
    decide_kernel(const __grid_constant__ Cache cache, const __grid_constant__ Wanted wanted) {
  pdl_wait();
  pdl_release();
  const Experts experts(cache.experts);
  const bool adapts = wanted.learns && wanted.ids;
  mark_wanted(cache, wanted, experts);
  __syncthreads();
  score_experts(cache, adapts, experts);
  __syncthreads();
  if (threadIdx.x < kWarp) place_misses(cache, adapts, wanted.learns, experts);
  __syncthreads();
  move_offsets(cache, experts);
}

// It never lets the next kernel start early, since that one may read weights before it waits.
__global__ void __launch_bounds__(kThreads) copy_kernel(const Transfer* transfers, const int* transfer_count) {
  constexpr int kStride = kCopyBlocks * kThreads;
  pdl_wait();
  const int count = *transfer_count;
  for (int index = 0; index < count; ++index) {
    const Transfer transfer = transfers[index];
    const uint4* source = reinterpret_cast<const uint4*>(transfer.source);
    uint4* target = reinterpret_cast<uint4*>(transfer.target);
    const int chunks = transfer.bytes / kChunkBytes;
    for (int first = blockIdx.x * kThreads + threadIdx.x; first < chunks; first += kLoadsAThread * kStride) {
      uint4 loaded[kLoadsAThread];
#pragma unroll
      for (int load = 0; load < kLoadsAThread; ++load) {
        if (first + load * kStride < chunks) loaded[load] = source[first + load * kStride];
      }
#pragma unroll
      for (int load = 0; load < kLoadsAThread; ++load) {
        if (first + load * kStride < chunks) target[first + load * kStride] = loaded[load];
      }
    }
  }
  if (count > 0) __threadfence();
}

}  // namespace

void fetch_experts(const Cache& cache, const Wanted& wanted, cudaStream_t stream) {
  launch(decide_kernel, {dim3(1), kThreads, cache.experts * Experts::kBytesEach}, stream, cache, wanted);
  launch(copy_kernel, {dim3(kCopyBlocks), kThreads}, stream, cache.transfers, cache.transfer_count);
}

}  // namespace laguna
