// The trellis search on a CPU: Viterbi round a ring of 256 weights.
// Each step gives -DWEIGHTS weights, and -DHALF_BITS is twice their rate.
#include <atomic>
#include <cmath>
#include <limits>
#include <thread>
#include <vector>

#include "sweeps.h"

namespace {

constexpr int kTile = 256, kRing = kTile / kWeights;
// A step whose best path costs more than this has lost too many others, and is redone in floats.
constexpr int kStrained = 128;
// A guess at how much more a dead path costs. At high rates, one that missed an outlier is far behind.
constexpr int kPastDead = HALF_BITS <= 8 ? 3 * kDead : 100000;
// The steps before the ring's seam that have a say in its node.
constexpr int kLead = kWeights == 2 ? 26 : HALF_BITS <= 7 ? std::min(96 / HALF_BITS * 2, 64) : 52;
static_assert(kLead % 2 == 0, "the run-up must end in the first of its two buffers");

constexpr int bits_at(int step) { return step % 2 ? kOddBits : kEvenBits; }
constexpr int bits_in_last(int steps) { return (steps * (kEvenBits + kOddBits) + 1) / 2; }

// The last steps, whose bits that node dictates. Paths with other bits would crowd it out.
constexpr int kClosing = 2 * (16 - kEvenBits) / (kEvenBits + kOddBits), kOpen = kRing - kClosing;

using Target = std::array<float, kWeights>;

template <typename Cost>
int cheapest_of(const Cost* costs, int count) {
  return std::find(costs, costs + count, least_of(costs, count)) - costs;
}

Values in_units(const float* values, float unit) {
  Values scaled;
  for (int i = 0; i < kStates * kWeights; ++i) scaled[i % kWeights].push_back(values[i] / unit);
  return scaled;
}

float path_cost(uint8_t path) { return path + (path == kDead) * kPastDead; }

float error_cost(const Values& values, int index, Target target) {
  float cost = 0;
  for (int i = 0; i < kWeights; ++i) {
    const float error = values[i][index] - target[i];
    cost += kGain * error * error;
  }
  return cost;
}

// The steps of one shape, forwards and back.
template <typename Shape>
class Stepper {
  static constexpr int kBranches = Shape::kBranches, kWays = Shape::kWays, kNodes = Shape::kNodes;

 public:
  Stepper(const Values& values, float lowest, float highest)
      : values_(values), lowest_(lowest), highest_(highest), sweep_(values, lowest, highest) {
    for (int i = 0; i < kWeights; ++i)
      for (int node = 0; node < kNodes; ++node)
        for (int state = node; state < kStates; state += kNodes) arriving_[i].push_back(values[i][state]);
  }

  uint8_t advance(const Costs& last, Costs& next, Target target, uint8_t floor) const {
    if (std::all_of(target.begin(), target.end(), [&](float it) { return it >= lowest_ && it <= highest_; })) {
      const uint8_t least = sweep_.step(last, next, target.data(), floor);
      if (least + floor <= kStrained) return least;
    }
    step_exactly(last, next, target);
    return 0;
  }

  // The last state of the cheapest path to `node`.
  int state_into(int node, const Costs& last, Target target) const {
    const uint8_t* before = last.of + node / kBranches;
    float costs[kWays];
    for (int oldest = 0; oldest < kWays; ++oldest)
      costs[oldest] =
          path_cost(before[oldest * Shape::kMiddles]) + error_cost(arriving_, node * kWays + oldest, target);
    return cheapest_of(costs, kWays) * kNodes + node;
  }

 private:
  void step_exactly(const Costs& last, Costs& next, Target target) const {
    float best[kNodes];
    std::fill_n(best, kNodes, std::numeric_limits<float>::max());
    for (int from = 0; from < Shape::kSources; ++from) {
      if (last.of[from] == kDead) continue;
      float* to = best + from % Shape::kMiddles * kBranches;
      const float before = last.of[from];
#pragma omp simd
      for (int newest = 0; newest < kBranches; ++newest) {
        const float cost = before + error_cost(values_, from * kBranches + newest, target);
        to[newest] = cost < to[newest] ? cost : to[newest];
      }
    }
    const float least = least_of(best, kNodes);
    for (int node = 0; node < kNodes; ++node) {
      const float cost = best[node] - least + 0.5f;
      next.of[node] = int(cost < kDead ? cost : kDead);
    }
  }

  const Values& values_;
  Values arriving_;  // the same, by the node that they lead to
  float lowest_, highest_;
  Sweep<Shape> sweep_;
};

class Codebook {
 public:
  Codebook(const float* values, float unit)
      : values_(in_units(values, unit)),
        unit_(unit),
        lowest_(std::floor(*std::min_element(values, values + kStates * kWeights) / unit)),
        highest_(*std::max_element(values, values + kStates * kWeights) / unit),
        even_(values_, lowest_, highest_),
        odd_(values_, lowest_, highest_) {}

  void search_ring(const float* tile, uint16_t* states, Costs* history) const {
    Target targets[kRing];
    for (int t = 0; t < kTile; ++t) targets[t / kWeights][t % kWeights] = std::isfinite(tile[t]) ? tile[t] / unit_ : 0;
    // A run-up over the ring's end favours the nodes at which a path can close cheaply.
    std::fill_n(history[0].of, kMostNodes, 0);
    uint8_t floor = 0;
    for (int t = 0; t < kLead; ++t)
      floor = advance(t, history[t % 2], history[1 - t % 2], targets[kRing - kLead + t], floor);
    run_open(targets, history, floor);
    const int best = cheapest_of(history[kOpen].of, kStates >> bits_at(kOpen));
    const int junction = trace_back(targets, best, history, states, -1);
    // The path that ends there nearly always joins that one. If not, it is made to.
    if (close(targets, junction, history, states, junction) != junction) {
      std::fill_n(history[0].of, kMostNodes, kDead);
      history[0].of[junction] = 0;
      run_open(targets, history, 0);
      close(targets, junction, history, states, -1);
    }
    // Should the ring not have closed, report the states that its bits do decode to.
    for (int t = 0; t < 16; ++t)
      states[t] = states[(t + kRing - 1) % kRing] << bits_at(t) | states[t] % (1 << bits_at(t));
  }

 private:
  // Where all steps are alike, one set of tables serves, and stays in the cache.
  static bool is_odd(int t) { return kOddBits > kEvenBits && t % 2; }

  uint8_t advance(int t, const Costs& last, Costs& next, Target target, uint8_t floor) const {
    return is_odd(t) ? odd_.advance(last, next, target, floor) : even_.advance(last, next, target, floor);
  }

  void run_open(const Target* targets, Costs* history, uint8_t floor) const {
    for (int t = 0; t < kOpen; ++t) floor = advance(t, history[t], history[t + 1], targets[t], floor);
  }

  // Finds the cheapest path that ends at `junction`, and returns the node that it starts at.
  int close(const Target* targets, int junction, const Costs* history, uint16_t* states, int known_start) const {
    // A way there is the bits that come before the junction's. Each step back adds a branch's.
    auto bits_of = [&](int way, int steps) { return (way * kMostNodes + junction) >> bits_in_last(steps); };
    float to_go[kMostNodes] = {};
    int ways = 1;
    for (int steps = 0; steps < kClosing; ways <<= bits_at(steps++))
      for (int branch = (1 << bits_at(steps)) - 1; branch >= 0; --branch)
        for (int way = 0; way < ways; ++way)
          to_go[branch * ways + way] =
              to_go[way] + error_cost(values_, bits_of(branch * ways + way, steps), targets[kRing - 1 - steps]);
    for (int way = 0; way < ways; ++way) to_go[way] += path_cost(history[kOpen].of[bits_of(way, kClosing)]);
    const int best = cheapest_of(to_go, ways);
    for (int steps = 0; steps < kClosing; ++steps) states[kRing - 1 - steps] = bits_of(best, steps);
    return trace_back(targets, bits_of(best, kClosing), history, states, known_start);
  }

  // If `states` already holds a path through `history`, from `known_start`, it stops on joining it.
  int trace_back(const Target* targets, int node, const Costs* history, uint16_t* states, int known_start) const {
    for (int t = kOpen - 1; t >= 0; --t) {
      const int best =
          is_odd(t) ? odd_.state_into(node, history[t], targets[t]) : even_.state_into(node, history[t], targets[t]);
      if (known_start >= 0 && states[t] == best) return known_start;
      states[t] = best;
      node = best >> bits_at(t);
    }
    return node;
  }

  Values values_;  // in units
  float unit_, lowest_, highest_;
  Stepper<Step<kEvenBits, kOddBits>> even_;
  Stepper<Step<kOddBits, kEvenBits>> odd_;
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
      codebook.search_ring(tiles + tile * kTile, states + tile * kRing, history);
  };
  std::vector<std::thread> helpers;
  for (int i = 1; i < threads; ++i) helpers.emplace_back(work, histories[i].data());
  work(histories[0].data());
  for (std::thread& helper : helpers) helper.join();
}
}
