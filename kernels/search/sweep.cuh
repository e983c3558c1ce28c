// One step of Viterbi's algorithm, which gives each node the cost of the cheapest path that ends there.
//
// A state's high bits are the node that it comes from, and its low bits the node that it leads to.
// A thread block visits all 65,536 states in each step. Each thread always visits the same 128, so it
// keeps their values in registers, and the codebook is only a table.
#pragma once

#include <platform/halves.cuh>

#include "numbers.cuh"
#include "search/search.h"

namespace laguna {

constexpr int kSearchThreads = 512, kSearchWarps = kSearchThreads / 32;
// A thread has runs of 8 consecutive states, which differ in their top four bits.
constexpr int kRunStates = 8, kRunBits = 4, kRuns = 1 << kRunBits, kRunStride = kStates / kRuns;
static_assert(kSearchThreads * kRunStates == kRunStride, "the threads must cover the states");

struct alignas(16) Run {
  uint32_t pairs[kRunStates / 2];
};

template <int kWeights, int kHalfBits>
struct Ring {
  static constexpr int kWidth = kWeights, kSteps = kRingWeights / kWidth;
  // The new bits of even and of odd steps.
  static constexpr int kEvenBits = kHalfBits * kWidth / 2, kOddBits = kHalfBits * kWidth - kEvenBits;
  static constexpr int kEvenNodes = kStates >> kEvenBits, kOddNodes = kStates >> kOddBits;
  // Costs are recorded once a hop. The way back tries every path through a hop at once, one a thread.
  static constexpr int kHopSteps = kOddBits == 1 ? 8 : kOddBits == 2 ? 4 : kOddBits <= 4 ? 2 : 1;
  static constexpr int kHopBits = kHopSteps * (kEvenBits + kOddBits) / 2;
  static constexpr int kHistorySize = (kSteps / kHopSteps + 1) * kEvenNodes;
  // Where more states lead to a node than a thread has runs, neighbouring lanes share them.
  static constexpr int kSharers = kEvenBits > kRunBits ? 1 << (kEvenBits - kRunBits) : 1;
  // At one bit two arrays of costs would not fit in shared memory.
  static constexpr bool kInPlace = kOddBits == 1;
  static constexpr int kCostBytes = (kEvenNodes + (kInPlace ? 0 : kOddNodes)) * sizeof(Half);
  // Two values a state would fill the registers, so some runs of the second wait in shared memory.
  static constexpr int kParkedRuns = kWidth == 1 ? 0 : kEvenBits < 4 ? 8 : 10;
};

template <class Shape>
class Sweep {
 public:
  // `parked` has room for `kParkedRuns` a thread.
  __device__ Sweep(const Half* values, Run* parked) : parked_(parked + threadIdx.x) {
    unrolled<Shape::kWidth * kRuns>([&](auto index) LAGUNA_INLINED {
      constexpr int kIndex = decltype(index)::value;
      const Run run = load<Run>(values + kIndex * kRunStride + first_state());
      if constexpr (kIndex < kHeld) held_[kIndex] = run;
      else parked_[(kIndex - kHeld) * kSearchThreads] = run;
    });
  }

  // A step of kIn new bits, before one of kOut. `targets` has each of its weights twice in a word.
  // `finish(node, costs)` gets this thread's runs of nodes.
  template <int kIn, int kOut, class Finish>
  __device__ __forceinline__ void step(const Half* before, const uint32_t* targets, Finish finish) const {
    constexpr int kResults = kOut < kRunBits ? kRuns >> kOut : 1;
    const uint32_t first = targets[0], second = targets[Shape::kWidth - 1];
    const Half* own = before + (first_state() >> kIn);
    Run best[kResults];
    unrolled<kRuns>([&](auto run) LAGUNA_INLINED {
      constexpr int kRun = decltype(run)::value;
      Run costs = incoming<kIn>(own + (kRun * kRunStride >> kIn));
      add_errors<kRun>(costs, first);
      if constexpr (Shape::kWidth == 2) add_errors<kRuns + kRun>(costs, second);
      Run& least = best[kRun % kResults];
      for (int i = 0; i < 4; ++i)
        least.pairs[i] = kRun < kResults ? costs.pairs[i] : least_halves(least.pairs[i], costs.pairs[i]);
    });
#pragma unroll
    for (int distance = 1; distance < Shape::kSharers; distance *= 2)
      for (uint32_t& pair : best[0].pairs) pair = least_halves(pair, __shfl_xor_sync(kAllLanes, pair, distance));
    if constexpr (Shape::kInPlace) __syncthreads();
    if (threadIdx.x % Shape::kSharers) return;
#pragma unroll
    for (int run = 0; run < kResults; ++run) finish(run * kRunStride + first_state(), best[run]);
  }

 private:
  static constexpr int kHeld = Shape::kWidth * kRuns - Shape::kParkedRuns;

  __device__ static uint32_t first_state() {
    return threadIdx.x % Shape::kSharers * (kRunStride / Shape::kSharers) + threadIdx.x / Shape::kSharers * kRunStates;
  }

  // The costs of the nodes that a run of states comes from.
  template <int kIn>
  __device__ static Run incoming(const Half* nodes) {
    if constexpr (kIn == 1) {
      const uint2 four = load<uint2>(nodes);
      return {{twice(four.x, false), twice(four.x, true), twice(four.y, false), twice(four.y, true)}};
    } else {
      const uint32_t word = kIn == 2 ? load<uint32_t>(nodes) : *nodes;
      const uint32_t low = twice(word, false), high = twice(word, kIn == 2);
      return {{low, low, high, high}};
    }
  }

  template <int kIndex>
  __device__ __forceinline__ void add_errors(Run& costs, uint32_t target) const {
    Run values;
    if constexpr (kIndex < kHeld) values = held_[kIndex];
    else values = parked_[(kIndex - kHeld) * kSearchThreads];
    for (int i = 0; i < 4; ++i) costs.pairs[i] = add_squares(costs.pairs[i], subtract_halves(values.pairs[i], target));
  }

  Run held_[kHeld];
  Run* parked_;
};

}  // namespace laguna
