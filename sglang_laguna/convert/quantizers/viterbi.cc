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
// The steps on each side of the ring's seam that decide its node.
constexpr int kLead = BITS <= 3 ? std::min(144 / BITS, kRing / 2) : 52;
// The last steps, whose bits that node dictates. Paths with other bits would crowd it out.
constexpr int kClosing = (16 - BITS) / BITS;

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

// Returns the least of the new costs, which are less by `floor` than their sums.
uint8_t step(const Costs& last, Costs& next, const Window& window, CostTable table, uint8_t floor) {
  const Lanes lowering = Lanes::all(floor);
  const uint8_t* codes = window.codes;
  Lanes least = Lanes::all(kDead);
  auto cheapest = [&](auto cost_before) {
    Lanes best[2];  // two chains, to hide latency
#pragma GCC unroll 16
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
  uint8_t lanes[Lanes::kCount], result = kDead;
  least.store(lanes);
  for (uint8_t lane : lanes) result = std::min(result, lane);
  return result;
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
    float targets[kRing], seam[2 * kLead];
    for (int t = 0; t < kRing; ++t) targets[t] = std::isfinite(tile[t]) ? tile[t] / unit_ : 0;
    for (int t = 0; t < 2 * kLead; ++t) seam[t] = targets[(kRing - kLead + t) % kRing];
    search_path(seam, 2 * kLead, -1, states, history);
    search_path(targets, kRing, states[kLead - 1] % kNodes, states, history);
    // Should the ring not have closed, report the states that its bits do decode to.
    for (int t = 0; t < 16; ++t)
      states[t] = states[(t + kRing - 1) % kRing] << BITS | states[t] % kBranches;
  }

 private:
  // The cheapest path that starts and ends at `junction`, or anywhere if that is negative.
  void search_path(const float* targets, int length, int junction, uint16_t* states,
                   Costs* history) const {
    std::fill_n(history[0].of, kNodes, junction < 0 ? 0 : kDead);
    if (junction >= 0) history[0].of[junction] = 0;
    uint8_t floor = 0;
    const int open = junction < 0 ? length : length - kClosing;
    for (int t = 0; t < open; ++t) floor = advance(history[t], history[t + 1], targets[t], floor);
    for (int t = open; t < length; ++t) {
      const int newest = (junction >> (length - 1 - t) * BITS) % kBranches;
      step_exactly<1>(history[t], history[t + 1], targets[t], newest);
    }
    const uint8_t* ends = history[length].of;
    int node = junction < 0 ? std::min_element(ends, ends + kNodes) - ends : junction;
    for (int t = length - 1; t >= 0; --t) {
      float best = std::numeric_limits<float>::infinity();
      states[t] = node;
      for (int state = node; state < kStates; state += kNodes) {
        const float cost = exact(history[t].of[state >> BITS], state, targets[t]);
        if (cost < best) best = cost, states[t] = state;
      }
      node = states[t] >> BITS;
    }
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
    step_exactly<kBranches>(last, next, target, 0);
    return 0;
  }

  // Only `kChoices` values of the newest bits are tried, from `first` on.
  template <int kChoices>
  void step_exactly(const Costs& last, Costs& next, float target, int first) const {
    float best[kNodes];
    std::fill_n(best, kNodes, std::numeric_limits<float>::max());
    for (int from = 0; from < kNodes; ++from) {
      if (last.of[from] == kDead) continue;
      float* to = best + from % kMiddles * kBranches;
      for (int newest = first; newest < first + kChoices; ++newest)
        to[newest] = std::min(to[newest], exact(last.of[from], from * kBranches + newest, target));
    }
    float least = best[0];
#pragma omp simd reduction(min : least)
    for (int node = 0; node < kNodes; ++node) least = best[node] < least ? best[node] : least;
    for (int node = 0; node < kNodes; ++node) {
      const float cost = best[node] - least + 0.5f;
      next.of[node] = int(cost < kDead ? cost : kDead);
    }
  }

  float exact(uint8_t before, int state, float target) const {
    const float error = values_[state] - target;
    return (before == kDead ? 4 * kDead : before) + kGain * error * error;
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
  while (int(histories.size()) < threads) histories.emplace_back(kRing + 1);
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
