// One step of the search, which gives each node the cost of the cheapest path that ends there.
//
// A state is  [oldest bits | middle | newest bits].  Without its newest bits it is the node that it
// comes from, and without its oldest the node that it leads to.
//
// Costs are bytes, so that a vector holds many. That is enough because only paths within about
// twenty times the mean squared error of the best can still win. Values are measured in units, a
// fraction of the expected error.
//
// A sweep is built from the codebook's values. Its `step` returns the least of the new costs, all
// of which are less by `floor` than their sums. The target is a weight for each of a state's, and
// must lie within the codebook's range.
#pragma once

#include <cmath>
#include <numeric>
#include <type_traits>
#include <vector>

#include "lanes.h"

constexpr int kStates = 1 << 16, kWeights = WEIGHTS;
// The new bits of even and of odd steps. They differ at a half rate of one weight a state.
constexpr int kEvenBits = HALF_BITS * kWeights / 2, kOddBits = HALF_BITS * kWeights - kEvenBits;
constexpr int kMostNodes = kStates >> kEvenBits;
constexpr int kReach = kSpan / 2 - 1;  // the error, in units, that costs a path its life
constexpr float kGain = float(kDead) / (kReach * kReach);

// For each weight of a state, its value by state.
using Values = std::array<std::vector<float>, kWeights>;

struct alignas(64) Costs {
  uint8_t of[kMostNodes];
};

// A step that takes kIn new bits, before one that takes kOut.
template <int kIn, int kOut>
struct Step {
  static constexpr int kBits = kIn;
  static constexpr int kBranches = 1 << kIn, kWays = 1 << kOut;  // out of a source, and into a node
  static constexpr int kSources = kStates / kBranches, kNodes = kStates / kWays, kMiddles = kNodes / kBranches;
  // Lanes run over middles where there are enough of them, and else over the newest bits.
  static constexpr bool kByMiddles = kMiddles >= 64;
};

inline uint8_t byte_cost(float error) { return std::min<int>(kDead, kGain * error * error + 0.5f); }

template <typename Cost>
Cost least_of(const Cost* costs, int count) {
  Cost least = costs[0];
#pragma omp simd reduction(min : least)
  for (int i = 0; i < count; ++i) least = costs[i] < least ? costs[i] : least;
  return least;
}

// A byte for each state, from which a table made for the target gives that state's cost.
struct alignas(64) Codes {
  uint8_t of[kStates];  // in the order in which `sweep` reads them

  template <typename Shape, typename CodeOf>
  Codes(Shape, CodeOf code_of_state) {
    constexpr int kApart = Shape::kByMiddles ? Shape::kBranches : 1;  // the nodes of neighbouring lanes
    uint8_t* code = of;
    for (int run = 0; run < Shape::kNodes; run += Lanes::kCount * kApart)
      for (int node = run; node < run + kApart; ++node)
        for (int oldest = 0; oldest < Shape::kWays; ++oldest)
          for (int lane = 0; lane < Lanes::kCount; ++lane)
            *code++ = code_of_state(oldest * Shape::kNodes + node + lane * kApart);
  }
};

template <typename Table>
struct StateCosts {
  const Codes& codes;
  Table table;

  Lanes operator()(int place) const { return table[Lanes::load(codes.of + place)]; }
};

// The cheapest way into each lane's node, whose states' codes start at `place`.
template <int kWays, typename Before, typename CostsAt>
inline Lanes cheapest_way(Before before, const CostsAt& costs_at, int place) {
  auto through = [&](int oldest) { return before(oldest).plus(costs_at(place + oldest * Lanes::kCount)); };
  Lanes even = through(0), odd = through(1);  // two chains, to hide latency
#pragma GCC unroll 16
  for (int oldest = 2; oldest < kWays; oldest += 2)
    even = even.least(through(oldest)), odd = odd.least(through(oldest + 1));
  return even.least(odd);
}

template <typename Shape, typename CostsAt>
uint8_t sweep(const Costs& last, Costs& next, const CostsAt costs_at, uint8_t floor) {
  constexpr int kBranches = Shape::kBranches, kWays = Shape::kWays, kMiddles = Shape::kMiddles;
  const Lanes lowering = Lanes::all(floor);
  Lanes least = Lanes::all(kDead);
  if constexpr (Shape::kByMiddles) {
    for (int middle = 0, place = 0; middle < kMiddles; middle += Lanes::kCount) {
      Lanes in[kWays], out[2][kBranches];
#pragma GCC unroll 32
      for (int i = 0; i < kWays; ++i) in[i] = Lanes::load(last.of + i * kMiddles + middle);
#pragma GCC unroll 8
      for (Lanes& costs : out[0]) {
        costs = cheapest_way<kWays>([&](int oldest) { return in[oldest]; }, costs_at, place).lowered(lowering);
        least = least.least(costs);
        place += kWays * Lanes::kCount;
      }
      // Transpose, since a node is its middle followed by its newest bits.
#pragma GCC unroll 8
      for (int round = 0; round < Shape::kBits; ++round) {
        const Lanes* from = out[round % 2];
#pragma GCC unroll 16
        for (int i = 0; i < kBranches / 2; ++i)
          Lanes::interleave(from[i], from[i + kBranches / 2], out[1 - round % 2] + 2 * i);
      }
#pragma GCC unroll 32
      for (int i = 0; i < kBranches; ++i)
        out[Shape::kBits % 2][i].store(next.of + middle * kBranches + i * Lanes::kCount);
    }
  } else {
    for (int node = 0; node < Shape::kNodes; node += Lanes::kCount) {
      auto before = [&](int oldest) { return Lanes::all(last.of[oldest * kMiddles + node / kBranches]); };
      const Lanes costs = cheapest_way<kWays>(before, costs_at, node * kWays).lowered(lowering);
      least = least.least(costs);
      costs.store(next.of + node);
    }
  }
  uint8_t lanes[Lanes::kCount];
  least.store(lanes);
  return least_of(lanes, Lanes::kCount);
}

// At one bit the error is so large that a few levels can stand for all values, and a short table
// is faster. They are spaced as is best for a Gaussian.
template <typename Shape>
class CoarseSweep {
 public:
  CoarseSweep(const Values& values, float, float) : CoarseSweep(values[0]) {}

  explicit CoarseSweep(const std::vector<float>& values)
      : spread_(std::sqrt(6 * std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / kStates)),
        codes_(Shape{}, [&](int state) { return code_of(values[state]); }) {
    int members[kFewCodes] = {};
    for (float value : values) levels_[code_of(value)] += value, ++members[code_of(value)];
    for (int code = 0; code < kFewCodes; ++code) levels_[code] /= std::max(members[code], 1);
  }

  uint8_t step(const Costs& last, Costs& next, const float* target, uint8_t floor) const {
    uint8_t costs[kCodes] = {};
    for (int code = 0; code < kFewCodes; ++code) costs[code] = byte_cost(levels_[code] - *target);
    return sweep<Shape>(last, next, StateCosts<ShortCostTable>{codes_, ShortCostTable(costs)}, floor);
  }

 private:
  int code_of(float value) const {
    return std::min<int>(kFewCodes / 2 * (1 + std::erf(value / spread_)), kFewCodes - 1);
  }

  double spread_;
  Codes codes_;
  float levels_[kFewCodes] = {};
};

// One weight of every state, stored once for each window of targets, as 7-bit offsets from that window.
class Windows {
 public:
  template <typename Shape>
  Windows(Shape shape, const std::vector<float>& values, float lowest, float highest) : lowest_(lowest) {
    for (int start = 0; start <= highest - lowest; start += kStride)
      windows_.emplace_back(shape, [&](int state) {
        return std::clamp<int>(std::lround(values[state] - lowest) + kReach - start, 0, kCodes - 1);
      });
  }

  StateCosts<CostTable> costs_for(float target) const {
    const int level = target - lowest_, first = level % kStride;
    const float fraction = target - lowest_ - level;
    uint8_t costs[kCodes];
    std::fill_n(costs, kCodes, kDead);
    for (int i = 0; i < kSpan; ++i) costs[first + i] = byte_cost(i - kReach - fraction);
    return {windows_[level / kStride], CostTable(costs, first)};
  }

 private:
  static constexpr int kStride = kCodes - kSpan;
  float lowest_;
  std::vector<Codes> windows_;
};

template <typename Shape>
class WindowedSweep {
 public:
  WindowedSweep(const Values& values, float lowest, float highest) {
    for (const std::vector<float>& weight : values) windows_.emplace_back(Shape{}, weight, lowest, highest);
  }

  uint8_t step(const Costs& last, Costs& next, const float* target, uint8_t floor) const {
    const auto first = windows_[0].costs_for(target[0]);
    if (kWeights == 1) return sweep<Shape>(last, next, first, floor);
    const auto second = windows_[1].costs_for(target[1]);
    return sweep<Shape>(last, next, [=](int place) { return first(place).plus(second(place)); }, floor);
  }

 private:
  std::vector<Windows> windows_;
};

// At high rates few states are within reach of a target, so only those are visited.
template <typename Shape>
class SparseSweep {
  static constexpr int kBranches = Shape::kBranches, kNodes = Shape::kNodes;

 public:
  SparseSweep(const Values& values, float lowest, float highest)
      : lowest_(lowest), by_level_(int(highest - lowest) + kSpan) {
    for (int state = 0; state < kStates; ++state)
      by_level_[std::lround(values[0][state] - lowest) + kReach].push_back(
          {uint16_t(state / kBranches), uint16_t(state % kNodes)});
  }

  uint8_t step(const Costs& last, Costs& next, const float* target, uint8_t floor) const {
    const int level = *target - lowest_;
    const float fraction = *target - lowest_ - level;
    int best[kNodes];
    std::fill_n(best, kNodes, kDead);
    for (int distance = 0, visited = 0; distance <= kReach && visited < kEnough; ++distance)
      for (const int offset : {-distance, distance + 1}) {
        const int cost = byte_cost(offset - fraction);
        const std::vector<Branch>& branches = by_level_[level + kReach + offset];
#pragma GCC unroll 4
        for (const auto [from, to] : branches) best[to] = std::min(best[to], last.of[from] + cost);
        visited += branches.size();
      }
    for (int node = 0; node < kNodes; ++node) next.of[node] = best[node] == kDead ? kDead : best[node] - floor;
    return least_of(next.of, kNodes);
  }

 private:
  // Where values lie densely, errors are small, and the far ones are never chosen.
  static constexpr int kEnough = 2048;
  struct Branch {
    uint16_t from, to;
  };
  float lowest_;
  std::vector<std::vector<Branch>> by_level_;
};

template <typename Shape>
using Sweep = std::conditional_t<HALF_BITS == 2, CoarseSweep<Shape>,
                                 std::conditional_t<HALF_BITS <= 10, WindowedSweep<Shape>, SparseSweep<Shape>>>;
