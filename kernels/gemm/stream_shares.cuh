// How the streaming kernel's thread blocks divide the steps between them.
#pragma once

#include "gemm/stream_segments.cuh"

namespace laguna {
namespace {

// A wave is as many thread blocks as the card holds. Each wave's shares are half the last one's, and
// the card starts a thread block wherever one has ended, which evens out what the costs below miss.
struct Waves {
  unsigned count, blocks;
};

// A thread block has a cost of its own, so more waves pay only where tiles differ most: with pairs or
// several linear rates, once the experts have so many rows that fuller tiles are common.
inline Waves waves_for(const Call& call, const Gemm& gemm, unsigned blocks) {
  constexpr int kMostWaves = 3, kLeastSteps = 10;
  Waves waves{1, blocks};
  const bool tiles_differ = call.scales.any_pair || (call.scales.any_linear && TailCodecs::kCount > 1);
  if (tiles_differ && 2 * call.expected_routes >= 3 * call.experts) {
    const int steps = call.tail.slot_count * gemm.tail.parts * gemm.tail.blocks * gemm.tail.steps / (kWarps * blocks);
    while (waves.count < kMostWaves && steps >= kLeastSteps << (waves.count + 1)) ++waves.count;
  }
  return waves;
}

// Lane c works out the thread block's share of class c.
class Shares {
 public:
  __device__ Shares(const Call& call, const Gemm& gemm, const Plan& plan, const Waves& waves, int lane) {
    const int own = min(lane, kTileClasses - 1);
    const Matrices& sizes = own == kHotTiles ? gemm.hot : gemm.tail;
    first_tile_ = plan.class_starts[own];
    units_ = (plan.class_starts[own + 1] - first_tile_) * sizes.parts * sizes.blocks;
    const int steps = ceil_div(units_, kWarps) * sizes.steps;
    const int step_cost = own != kFullerTailTiles ? kStepCost : call.scales.any_pair ? kFullerPairCost : kFullerCost;
    const auto cost_of = [&](int other) { return __shfl_sync(kAllLanes, steps * step_cost, other); };
    const int fuller = cost_of(kFullerTailTiles), tail = fuller + cost_of(kTailTiles), hot = cost_of(kHotTiles);

    // The fuller tiles go first. With too little work to fill a ring twice, the hot tier joins the tail's run.
    const bool one_run = tail + hot < kFewSteps * kStepCost * waves.blocks, apart = !one_run && own == kHotTiles;
    const unsigned length = one_run ? tail + hot : apart ? hot : tail;
    const int before = own == kTailTiles ? fuller : own == kHotTiles && one_run ? tail : 0;

    // Two runs round up for different thread blocks.
    const unsigned place = (blockIdx.x + (apart ? waves.blocks / 2 : 0)) % waves.blocks;
    const unsigned size = 1u << (waves.count - 1 - blockIdx.x / waves.blocks);
    const unsigned parts = waves.blocks * ((1u << waves.count) - 1);
    const unsigned start = parts + waves.blocks - (2 * waves.blocks - place) * size;
    const auto cut = [&](unsigned part) {
      const int cost = length / parts * part + length % parts * part / parts;  // without a 64-bit division
      return min(max(cost - before, 0) / step_cost, steps);
    };
    begin_ = cut(start), end_ = cut(start + size);
  }

  __device__ Share of(int tile_class, const Plan& plan) const {
    const auto its = [&](int value) { return __shfl_sync(kAllLanes, value, tile_class); };
    return {plan.tiles + its(first_tile_), plan.input_rows, its(units_), its(begin_), its(end_)};
  }

 private:
  static constexpr int kStepCost = 2, kFullerCost = 3, kFullerPairCost = 4;  // as measured
  static constexpr int kFewSteps = 8;

  int first_tile_, units_, begin_, end_;
};

}  // namespace
}  // namespace laguna
