// The trellis search round a ring of 256 weights, one tile at a time in each thread block.
//
// A ring has no start, so a pass over it turned by half finds the node at its seam, the junction. A second
// pass finds the cheapest path from the junction back to it. Costs are fp16, which is exact enough because
// the least of them is taken off as they grow.
#include "search/sweep.cuh"

namespace laguna {
namespace {

constexpr int kMostSharedBytes = 99 << 10;
constexpr Half kUnreached = 0x7C00;  // infinity
constexpr int kAnyNode = -1;

template <class Shape>
struct Room {
  alignas(16) uint8_t costs[Shape::kCostBytes];
  float targets[kRingWeights];
  uint32_t half_targets[kRingWeights];
  uint32_t keys[2][kSearchWarps];
  Run parked[Shape::kParkedRuns * kSearchThreads + 1];
};

// The least of the threads' keys. A barrier must come between `post` and `least`.
class Poll {
 public:
  __device__ explicit Poll(uint32_t (*keys)[kSearchWarps]) : keys_(keys) {}

  __device__ void post(uint32_t key) {
    key = least_in_warp(key), turn_ ^= 1;
    if (threadIdx.x % 32 == 0) keys_[turn_][threadIdx.x / 32] = key;
  }

  __device__ uint32_t least() const { return least_in_warp(keys_[turn_][threadIdx.x % kSearchWarps]); }

 private:
  uint32_t (*keys_)[kSearchWarps];
  int turn_ = 0;
};

__device__ float value_of(Half bits) { return __half2float(bit_cast<__half>(bits)); }

template <class Shape>
class RingSearch {
 public:
  __device__ RingSearch(const Search& search, Room<Shape>& room)
      : search_(search), room_(room), sweep_(search.values, room.parked), poll_(room.keys) {}

  __device__ __forceinline__ void search_tile(int tile) {
    __syncthreads();
    if (threadIdx.x < kRingWeights) {
      const float weight = search_.tiles[int64_t(tile) * kRingWeights + threadIdx.x];
      const float target =
          fabsf(weight) < INFINITY ? fminf(fmaxf(weight * search_.scale, -search_.reach), search_.reach) : 0;
      room_.targets[threadIdx.x] = target;
      room_.half_targets[threadIdx.x] = bit_cast<Half>(__float2half_rn(target)) * 0x10001u;
    }
    int junction = kAnyNode;
#pragma unroll 1
    for (int pass = 0; pass < 2; ++pass) {
      const int end = pass ? Shape::kSteps : Shape::kSteps / 2;
      start_at(junction);
      advance(end - Shape::kSteps, end);
      // The second pass writes over the states of the first.
      junction = trace_back(pass ? junction : cheapest_node(), end, search_.states + int64_t(tile) * Shape::kSteps);
    }
  }

 private:
  __device__ Half* even_costs() const { return reinterpret_cast<Half*>(room_.costs); }
  __device__ Half* odd_costs() const { return even_costs() + (Shape::kInPlace ? 0 : Shape::kEvenNodes); }

  // The costs before a step that starts a hop.
  __device__ Half* history(uint32_t step) const {
    return search_.history + (blockIdx.x * Shape::kHistorySize + step / Shape::kHopSteps * Shape::kEvenNodes);
  }

  __device__ __forceinline__ void start_at(int junction) {
#pragma unroll 1
    for (int node = threadIdx.x; node < Shape::kEvenNodes; node += kSearchThreads)
      history(0)[node] = even_costs()[node] = junction == kAnyNode || node == junction ? 0 : kUnreached;
    poll_.post(0);
    __syncthreads();
  }

  __device__ __forceinline__ void advance(int first, int end) {
#pragma unroll 1
    for (int t = first; t < end; t += 2) {
      step<Shape::kEvenBits, Shape::kOddBits>(t, even_costs(), odd_costs(), Shape::kHopSteps == 1);
      step<Shape::kOddBits, Shape::kEvenBits>(t + 1, odd_costs(), even_costs(),
                                              Shape::kHopSteps <= 2 || (t + 2) % Shape::kHopSteps == 0);
    }
  }

  template <int kIn, int kOut>
  __device__ __forceinline__ void step(int t, const Half* before, Half* after, bool ends_hop) {
    const uint32_t* targets = room_.half_targets + uint32_t(t * Shape::kWidth) % kRingWeights;
    const uint32_t floor = ends_hop ? twice(poll_.least(), false) : 0;
    uint32_t least = twice(kUnreached, false);
    sweep_.template step<kIn, kOut>(before, targets, [&](uint32_t node, Run costs) LAGUNA_INLINED {
      if (ends_hop) {
        for (uint32_t& pair : costs.pairs) pair = subtract_halves(pair, floor), least = least_halves(least, pair);
        if (t + 1 >= 0) *reinterpret_cast<Run*>(history(t + 1) + node) = costs;
      }
      *reinterpret_cast<Run*>(after + node) = costs;
    });
    if (ends_hop) poll_.post(least_halves(least, twice(least, true)) & 0xFFFF);
    __syncthreads();
  }

  __device__ __forceinline__ int cheapest_node() {
    uint32_t key = ~0u;
#pragma unroll 1
    for (int node = threadIdx.x; node < Shape::kEvenNodes; node += kSearchThreads) {
      const uint32_t own = uint32_t(even_costs()[node]) << kStateBits | node;
      key = own < key ? own : key;
    }
    return cheapest(key) % kStates;
  }

  __device__ __forceinline__ uint32_t cheapest(uint32_t key) {
    poll_.post(key);
    __syncthreads();
    return poll_.least();
  }

  // Writes the states of the cheapest path to `node` before step `end`, and returns its node before step 0.
  __device__ __forceinline__ int trace_back(uint32_t node, int end, int* states) {
    constexpr uint32_t kWays = 1 << Shape::kHopBits;
    // A way is the bits that come before the node's. `visit` gets each state, the last one first.
    const auto follow = [&](uint32_t way, int t, auto visit) LAGUNA_INLINED {
      uint32_t bits = way * Shape::kEvenNodes + node;
#pragma unroll
      for (int step = Shape::kHopSteps - 1; step >= 0; --step) {
        visit(t + step, bits % kStates);
        bits >>= step % 2 ? Shape::kOddBits : Shape::kEvenBits;
      }
      return bits;
    };
#pragma unroll 1
    for (int t = end - Shape::kHopSteps; t >= 0; t -= Shape::kHopSteps) {
      uint32_t key = ~0u;
      if (threadIdx.x < kWays) {
        float cost = 0;
        const uint32_t from = follow(threadIdx.x, t, [&](int step, uint32_t state) LAGUNA_INLINED {
          for (int i = 0; i < Shape::kWidth; ++i) {
            const float error = value_of(search_.values[i * kStates + state]) - room_.targets[step * Shape::kWidth + i];
            cost += error * error;
          }
        });
        key = bit_cast<uint32_t>(cost + value_of(history(t)[from])) / kWays * kWays + threadIdx.x;
      }
      node = follow(cheapest(key) % kWays, t, [&](int step, uint32_t state) LAGUNA_INLINED {
        if (threadIdx.x == 0) states[step] = state;
      });
    }
    return node;
  }

  const Search& search_;
  Room<Shape>& room_;
  Sweep<Shape> sweep_;
  Poll poll_;
};

template <class Shape>
__global__ __launch_bounds__(kSearchThreads, 1) void search_kernel(const __grid_constant__ Search search) {
  static_assert(sizeof(Room<Shape>) <= kMostSharedBytes, "every card must have room");
  pdl_wait();
  RingSearch<Shape> rings(search, *reinterpret_cast<Room<Shape>*>(shared_memory()));
  for (int tile = blockIdx.x; tile < search.count; tile += gridDim.x) rings.search_tile(tile);
}

template <int kWidth, int... kHalfBits, class Use>
void with_any_of(int width, int half_bits, Use use) {
  ((width == kWidth && half_bits == kHalfBits ? use(Ring<kWidth, kHalfBits>{}) : void()), ...);
}

template <class Use>
void with_ring(int width, int half_bits, Use use) {
  with_any_of<1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16>(width, half_bits, use);
  with_any_of<2, 3, 4, 5, 6, 7, 8>(width, half_bits, use);
}

}  // namespace

int history_size(int width, int half_bits) {
  int size = 0;
  with_ring(width, half_bits, [&](auto shape) { size = shape.kHistorySize; });
  return size;
}

void search_tiles(const Search& search, cudaStream_t stream) {
  with_ring(search.width, search.half_bits, [&](auto shape) {
    using Shape = decltype(shape);
    launch(search_kernel<Shape>, {dim3(search.blocks), kSearchThreads, sizeof(Room<Shape>)}, stream, search);
  });
}

}  // namespace laguna
