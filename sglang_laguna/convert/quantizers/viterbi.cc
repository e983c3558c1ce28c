// The trellis search on a CPU: Viterbi over all 65,536 states, for one rate (-DBITS=K).
//
// A state is  [oldest K bits | middle | newest K bits].  Its low 16 - K bits are the node that it
// leads to, and its high 16 - K bits the node that it comes from. A step keeps, for each node, the
// cost of the cheapest path that ends there.
//
// Costs are bytes, so that a vector holds many. That is enough because only paths within about
// twenty times the mean squared error of the best can still win. Values are measured in `unit`s, a
// fraction of the expected error, and the codebook is stored once for each window of targets as
// 7-bit offsets from that window. A table made for each target turns those into costs.
#include <atomic>
#include <cmath>
#include <limits>
#include <memory>
#include <thread>
#include <vector>

#include "lanes.h"

namespace {

constexpr int kRing = 256, kStates = 1 << 16;
constexpr int kBranches = 1 << BITS, kNodes = kStates / kBranches, kMiddles = kNodes / kBranches;
// Whether lanes run over middles. At high rates there are too few, and they run over nodes.
constexpr bool kButterflies = kMiddles >= 64;
constexpr int kReach = kSpan / 2 - 1;  // the error, in units, that costs a path its life
constexpr float kGain = float(kDead) / (kReach * kReach);
constexpr int kWindowStride = kCodes - kSpan;
// A step whose best path costs more than this has lost too many others, and is redone in floats.
constexpr int kStrained = 128;
// The steps before the ring's seam that have a say in its node.
constexpr int kLead = BITS <= 3 ? std::min(96 / BITS, 64) : 52;
static_assert(kLead % 2 == 0, "the run-up must end in the first of its two buffers");
// The last steps, whose bits that node dictates. Paths with other bits would crowd it out.
constexpr int kClosing = (16 - BITS) / BITS, kOpen = kRing - kClosing;

struct alignas(64) Costs {
  uint8_t of[kNodes];
};
struct alignas(64) Window {
  uint8_t codes[kStates];  // in the order in which `step` reads them
};

int state_read_at(int place) {
  const int lane = place % Lanes::kCount, vector = place / Lanes::kCount;
  const int oldest = vector % kBranches, group = vector / kBranches;
  if (!kButterflies) return oldest * kNodes + group * Lanes::kCount + lane;
  const int newest = group % kBranches, middle = group / kBranches * Lanes::kCount + lane;
  return oldest * kNodes + middle * kBranches + newest;
}

template <typename Cost>
Cost least_of(const Cost* costs, int count) {
  Cost least = costs[0];
#pragma omp simd reduction(min : least)
  for (int i = 0; i < count; ++i) least = costs[i] < least ? costs[i] : least;
  return least;
}

// Returns the least of the new costs, which are less by `floor` than their sums.
uint8_t step(const Costs& last, Costs& next, const Window& window, CostTable table, uint8_t floor) {
  const Lanes lowering = Lanes::all(floor);
  const uint8_t* codes = window.codes;
  Lanes least = Lanes::all(kDead);
  auto cheapest = [&](auto cost_before) {
    Lanes best[2];  // two chains, to hide latency
#pragma GCC unroll 32
    for (int oldest = 0; oldest < kBranches; ++oldest, codes += Lanes::kCount) {
      const Lanes cost = cost_before(oldest).plus(table[Lanes::load(codes)]);
      best[oldest % 2] = oldest < 2 ? cost : best[oldest % 2].least(cost);
    }
    const Lanes result = best[0].least(best[1]).lowered(lowering);
    least = least.least(result);
    return result;
  };
  if constexpr (kButterflies) {
    for (int middle = 0; middle < kMiddles; middle += Lanes::kCount) {
      Lanes in[kBranches], out[2][kBranches];
#pragma GCC unroll 32
      for (int i = 0; i < kBranches; ++i) in[i] = Lanes::load(last.of + i * kMiddles + middle);
#pragma GCC unroll 8
      for (Lanes& costs : out[0]) costs = cheapest([&](int oldest) { return in[oldest]; });
      // Transpose, since a node is its middle followed by its newest bits.
#pragma GCC unroll 8
      for (int round = 0; round < BITS; ++round) {
        const Lanes* from = out[round % 2];
#pragma GCC unroll 16
        for (int i = 0; i < kBranches / 2; ++i)
          Lanes::interleave(from[i], from[i + kBranches / 2], out[1 - round % 2] + 2 * i);
      }
#pragma GCC unroll 32
      for (int i = 0; i < kBranches; ++i)
        out[BITS % 2][i].store(next.of + middle * kBranches + i * Lanes::kCount);
    }
  } else {
    for (int node = 0; node < kNodes; node += Lanes::kCount) {
      const uint8_t* before = last.of + node / kBranches;
      cheapest([&](int oldest) { return Lanes::all(before[oldest * kMiddles]); }).store(next.of + node);
    }
  }
  uint8_t lanes[Lanes::kCount];
  least.store(lanes);
  return least_of(lanes, Lanes::kCount);
}

class Codebook {
 public:
  Codebook(const float* values, float unit) : values_(values, values + kStates), unit_(unit) {
    for (float& value : values_) value /= unit;
    lowest_ = std::floor(*std::min_element(values_.begin(), values_.end()));
    highest_ = *std::max_element(values_.begin(), values_.end());
    windows_.resize(int(highest_ - lowest_) / kWindowStride + 1);
    for (int place = 0; place < kStates; ++place) {
      const int level = std::lround(values_[state_read_at(place)] - lowest_) + kReach;
      for (int i = 0; i < int(windows_.size()); ++i)
        windows_[i].codes[place] = std::clamp(level - i * kWindowStride, 0, kCodes - 1);
    }
  }

  void search_ring(const float* tile, uint16_t* states, Costs* history) const {
    float targets[kRing];
    for (int t = 0; t < kRing; ++t) targets[t] = std::isfinite(tile[t]) ? tile[t] / unit_ : 0;
    // A run-up over the ring's end favours the nodes at which a path can close cheaply.
    std::fill_n(history[0].of, kNodes, 0);
    uint8_t floor = 0;
    for (int t = 0; t < kLead; ++t)
      floor = advance(history[t % 2], history[1 - t % 2], targets[kRing - kLead + t], floor);
    run_open(targets, history, floor);
    const uint8_t* ends = history[kOpen].of;
    const int best = std::find(ends, ends + kNodes, least_of(ends, kNodes)) - ends;
    const int junction = trace_back(targets, best, history, states, -1);
    // The path that ends there nearly always joins that one. If not, it is made to.
    if (close(targets, junction, history, states, junction) != junction) {
      std::fill_n(history[0].of, kNodes, kDead);
      history[0].of[junction] = 0;
      run_open(targets, history, 0);
      close(targets, junction, history, states, -1);
    }
    // Should the ring not have closed, report the states that its bits do decode to.
    for (int t = 0; t < 16; ++t)
      states[t] = states[(t + kRing - 1) % kRing] << BITS | states[t] % kBranches;
  }

 private:
  void run_open(const float* targets, Costs* history, uint8_t floor) const {
    for (int t = 0; t < kOpen; ++t) floor = advance(history[t], history[t + 1], targets[t], floor);
  }

  // Finds the cheapest path that ends at `junction`, and returns the node that it starts at.
  int close(const float* targets, int junction, const Costs* history, uint16_t* states,
            int known_start) const {
    // A way there is the bits that come before the junction's. Each step back adds a branch's.
    auto bits_of = [&](int way, int steps) { return (way * kNodes + junction) >> steps * BITS; };
    float to_go[kNodes] = {};
    int ways = 1;
    for (int steps = 0; steps < kClosing; ++steps, ways *= kBranches)
      for (int branch = kBranches - 1; branch >= 0; --branch)
        for (int way = 0; way < ways; ++way)
          to_go[branch * ways + way] =
              to_go[way] + cost_of(bits_of(branch * ways + way, steps), targets[kRing - 1 - steps]);
    for (int way = 0; way < ways; ++way)
      to_go[way] += cost_of(history[kOpen].of[bits_of(way, kClosing)]);
    const int best = std::find(to_go, to_go + ways, least_of(to_go, ways)) - to_go;
    for (int steps = 0; steps < kClosing; ++steps) states[kRing - 1 - steps] = bits_of(best, steps);
    return trace_back(targets, bits_of(best, kClosing), history, states, known_start);
  }

  // If `states` already holds a path through `history`, from `known_start`, it stops on joining it.
  int trace_back(const float* targets, int node, const Costs* history, uint16_t* states,
                 int known_start) const {
    for (int t = kOpen - 1; t >= 0; --t) {
      float least = std::numeric_limits<float>::infinity();
      int best = node;
      for (int state = node; state < kStates; state += kNodes) {
        const float cost = cost_of(history[t].of[state >> BITS]) + cost_of(state, targets[t]);
        if (cost < least) least = cost, best = state;
      }
      if (known_start >= 0 && states[t] == best) return known_start;
      states[t] = best;
      node = best >> BITS;
    }
    return node;
  }

  uint8_t advance(const Costs& last, Costs& next, float target, uint8_t floor) const {
    if (target >= lowest_ && target <= highest_) {
      const int level = target - lowest_, first = level % kWindowStride;
      const float fraction = target - lowest_ - level;
      uint8_t costs[kCodes];
      std::fill_n(costs, kCodes, kDead);
      for (int i = 0; i < kSpan; ++i) {
        const float error = i - kReach - fraction;
        costs[first + i] = std::min<int>(kDead, kGain * error * error + 0.5f);
      }
      const uint8_t least = step(last, next, windows_[level / kWindowStride], {costs, first}, floor);
      if (least + floor <= kStrained) return least;
    }
    step_exactly(last, next, target);
    return 0;
  }

  void step_exactly(const Costs& last, Costs& next, float target) const {
    float best[kNodes];
    std::fill_n(best, kNodes, std::numeric_limits<float>::max());
    for (int from = 0; from < kNodes; ++from) {
      if (last.of[from] == kDead) continue;
      float* to = best + from % kMiddles * kBranches;
      const float before = last.of[from];
#pragma omp simd
      for (int newest = 0; newest < kBranches; ++newest) {
        const float cost = before + cost_of(from * kBranches + newest, target);
        to[newest] = cost < to[newest] ? cost : to[newest];
      }
    }
    const float least = least_of(best, kNodes);
    for (int node = 0; node < kNodes; ++node) {
      const float cost = best[node] - least + 0.5f;
      next.of[node] = int(cost < kDead ? cost : kDead);
    }
  }

  static float cost_of(uint8_t path) { return path + (path == kDead) * 3 * kDead; }

  float cost_of(int state, float target) const {
    const float error = values_[state] - target;
    return kGain * error * error;
  }

  std::vector<float> values_;  // by state, in units
  std::vector<Window> windows_;
  float unit_, lowest_, highest_;
};

struct Search {
  Codebook codebook;
  std::vector<std::vector<Costs>> histories;  // by thread, and kept, since they take megabytes
};

}  // namespace

extern "C" {

void* create_search(const float* values, float unit) { return new Search{{values, unit}, {}}; }

// One call at a time for each search.
void search_tiles(void* handle, const float* tiles, uint16_t* states, int64_t count, int threads) {
  auto& [codebook, histories] = *static_cast<Search*>(handle);
  while (int(histories.size()) < threads) histories.emplace_back(kOpen + 1);
  std::atomic<int64_t> next = 0;
  auto work = [&, &codebook = codebook](Costs* history) {
    for (int64_t tile; (tile = next++) < count;)
      codebook.search_ring(tiles + tile * kRing, states + tile * kRing, history);
  };
  std::vector<std::thread> helpers;
  for (int i = 1; i < threads; ++i) helpers.emplace_back(work, histories[i].data());
  work(histories[0].data());
  for (std::thread& helper : helpers) helper.join();
}
}
