// What the kernels of one layer call share, and their launchers.
#pragma once

#include <cuda_runtime_api.h>

#include <cmath>
#include <cstdint>

#include "layout.h"

namespace laguna {

using Half = uint16_t;  // fp16 bits

enum class TileKind : int16_t { kTail, kTailInt8, kHot };

// Up to `tile_rows` consecutive positions of the sorted routes, all of one expert.
struct alignas(16) Tile {
  int slot, first, rows;
  TileKind kind;
};

// The route at one position, and its tile.
struct alignas(16) SortedRoute {
  int route, slot, first;
  int16_t rows;
  TileKind kind;
};

struct alignas(8) ChunkStart {
  int tile, position;
};

// Tiles of one class take about equally long. Only streaming a linear codebook has the second: the
// tiles of experts with more than kLimbRows rows, or with mul1 in a layer of pairs.
enum TileClass { kTailTiles, kFullerTailTiles, kHotTiles, kTileClasses };
constexpr int kLimbRows = 4;
// Up to so many routes can run in two launches, with `Method::kDecode`.
constexpr int kDecodeRoutes = 64;
constexpr int kDecodeResident = 2;  // its thread blocks a multiprocessor
// Up to so many streamed routes can do without a kernel to plan them.
constexpr int kFewRoutes = 120;

// Routes sorted by class and slot. Routes that add nothing are left out.
struct Plan {
  static constexpr int kMaxPlanners = 32;

  int* counts;               // [planner][run]
  int* class_starts;         // [kTileClasses + 1], in tiles
  int* work_counters;        // one for each GEMM launch
  ChunkStart* chunk_starts;  // [chunks + 1]
  Tile* tiles;
  SortedRoute* sorted;
  int* input_rows;   // by position: its row of `Call::rows`
  int* positions;    // by route; -1 if left out
  uint8_t* massive;  // by token: too peaked for int8
};

// The blocks of an expert's intermediate channels that one of its slices has. It may have none.
struct alignas(8) Span {
  int first, blocks;
};

enum Projection { kGate, kUp, kDown, kProjections };

// One quant-info. sglang_laguna/ops/quant_info.py describes the tensors.
struct Tier {
  static constexpr int kMaxSlices = kWarp;

  const int* slots;  // null if the tier is empty
  const uint8_t* weights;
  const Span* spans;
  const int64_t* offsets;
  const int* codecs;
  const float* multipliers;
  const float* gate_up_biases;  // [slot][gate, up][width]; both are null if the layer has none
  const float* down_biases;     // [slot][hidden], added once for each route
  int slot_count;
  int slices, slice_blocks;  // the most that an expert has
  bool paired;               // gate and up are one matrix, in which their blocks alternate
  // If not, the entries of gate and of up both describe the one matrix, in every table, and only
  // gate's results are read. Such a tier is never paired.
  bool gated;

  // Without a gate, the last slice's second entry is left out. Nearly all such experts have one slice.
  LAGUNA_INLINE int gate_up_parts() const { return paired ? slices : 2 * slices - (slices > 0 && !gated); }
};

// `activated` in activation.cuh applies it.
struct Activation {
  enum Function { kSilu, kGelu, kGeluTanh, kSquaredRelu } function;
  bool gated;
  float gate_limit, up_limit;  // both infinite, or neither
  float sharpness, up_offset;

  LAGUNA_INLINE bool is_swiglu() const { return function == kSilu && gated; }
};

// The linear codebooks, as bits.
enum LinearBook { kMul1 = 1, kPair = 2 };

// The tail's suh and svh. Hidden-side vectors that are not shared lie in the order of their matrices.
struct ChannelScales {
  const Half *gate_up_in, *gate_up_out, *down_in, *down_out;
  const int *input_vectors, *output_vectors;
  const int *linear_inputs, *linear_downs, *linear_experts;  // the `LinearBook`s of each
  int shared_inputs;  // how many vectors all gates and ups share; 0 if they do not
  bool shared_outputs, any_linear, any_pair;
};

enum class Method { kDecode, kStream, kTiled, kHopper };

// How the inputs of gate and up are made. All but the last leave rows that the GEMM gathers.
enum class Staging {
  kByToken,     // once for each vector that the layer shares
  kByRoute,     // for each of the route's matrices, without waiting for the plan
  kByPosition,  // the same, for one chunk of the sorted routes
  kInTiles,     // the same, in each tile's own layout. It needs no view of a whole row, so is fp16
};

// Shared memory that the driver takes for each thread block.
constexpr int kReservedBytes = 1 << 10;

struct Card {
  int multiprocessors, shared_bytes;  // the latter of one multiprocessor

  bool is_small() const { return shared_bytes <= 100 << 10; }
};

struct Call {
  const void* x;
  const void* ids;
  const float* router_weights;
  float* out;
  bool is_bfloat16, ids_are_int64, weight_on_input;
  int routes, top_k;
  int routes_per_output;  // top_k, or 1 to keep the routes apart
  // If not null, top_k is 1, and the rows from this one on are padding that is neither read nor written.
  const int* live_routes;
  int expected_routes;  // the host's guess at that, or all
  Activation activation;
  float routed_scale;

  int experts, hidden, width;
  float gate_up_headroom, down_headroom;  // what results are divided by before they are stored
  Tier hot, tail;
  ChannelScales scales;

  Card card;
  Method method;
  Staging staging;
  bool int8;
  float massive_share;  // of a row's energy in one channel, from which it stays out of int8
  int tile_rows;
  int chunk_routes, chunks;    // gate and up run on this many positions at a time
  int window_blocks, windows;  // down runs on this many blocks of outputs at a time

  Plan plan;
  uint8_t* rows;          // [row][copy][hidden]: x, scaled into range, and rotated for the tail
  float* row_factors;     // [row][copy]: undoes the scaling
  uint8_t* tile_inputs;   // a chunk's inputs under Staging::kInTiles
  float* input_sums;      // of each block of gate's and up's inputs, where a linear codebook reads fp16
  void* projected;        // a chunk's results, [position][block][gate, up]: fp32 if streamed, else fp16.
                          // Under Method::kDecode, each thread block's own sums
  uint8_t* activated;     // all inputs of down, in tiles
  float* activated_sums;  // as `input_sums`
  float* output_factors;  // [position][slice]: turns a result of down into its share of the output
  Half* terms;            // a window's results of down, [position][slice][block]

  LAGUNA_INLINE int tokens() const { return routes / top_k; }
  LAGUNA_INLINE int outputs() const { return routes / routes_per_output; }
  LAGUNA_INLINE int hidden_blocks() const { return hidden / kBlock; }
  LAGUNA_INLINE int width_blocks() const { return width / kBlock; }
  LAGUNA_INLINE int most_slices() const { return hot.slices > tail.slices ? hot.slices : tail.slices; }
  LAGUNA_INLINE bool has_biases() const { return hot.down_biases || tail.down_biases; }
  LAGUNA_INLINE bool is_plain() const { return activation.is_swiglu() && !has_biases(); }
  // Under int8 an expert's massive rows are a run of their own.
  LAGUNA_INLINE int runs() const { return int8 ? 2 * experts : experts; }

  LAGUNA_INLINE int decode_blocks() const { return kDecodeResident * card.multiprocessors; }
  // The most in one of its tiles, a power of two.
  LAGUNA_INLINE int decode_rows() const { return tokens() > 2 || tile_rows == 1 ? tile_rows : tokens(); }
  LAGUNA_INLINE float output_weight(float router_weight) const {
    return routed_scale * (weight_on_input ? 1.0f : router_weight);
  }
  LAGUNA_INLINE bool is_fuller(int tail_slot, int rows) const {
    return rows > kLimbRows || (scales.any_pair && scales.linear_experts[tail_slot] & kMul1);
  }
  // mcg and 3inst stream batches that other codebooks run in two launches, so the plan's launch counts most there.
  // A small card has no shared memory to spare for a plan in every thread block.
  bool skips_plan_kernel() const {
    const bool is_few = method == Method::kStream && staging != Staging::kInTiles && routes <= kFewRoutes;
    return is_few && tail.slots && !scales.any_linear && !card.is_small();
  }
  // Thread blocks for a kernel that loops over up to `rows` rows.
  LAGUNA_INLINE int row_blocks(int rows) const { return expected_routes < rows ? expected_routes : rows; }

  // Hot experts read the first copy of a row.
  LAGUNA_INLINE int route_copies() const { return tail.slots ? 2 * tail.slices : 1; }
  LAGUNA_INLINE int first_shared_copy() const { return hot.slots ? 1 : 0; }
  LAGUNA_INLINE int row_copies() const {
    if (staging == Staging::kInTiles) return 1;
    return staging == Staging::kByToken ? first_shared_copy() + scales.shared_inputs : route_copies();
  }

  // A tile belongs to the chunk in which it starts, and may reach past that chunk's end.
  LAGUNA_INLINE int chunk_capacity() const { return chunks > 1 ? chunk_routes + tile_rows : routes; }
  LAGUNA_INLINE int row_count() const {
    return staging == Staging::kByRoute ? routes : staging == Staging::kByPosition ? chunk_capacity() : tokens();
  }
  LAGUNA_INLINE int input_row(int route, int position) const {
    return staging == Staging::kByRoute ? route : staging == Staging::kByPosition ? position : route / top_k;
  }
  LAGUNA_INLINE int first_row(int chunk) const { return staging == Staging::kByPosition ? chunk * chunk_routes : 0; }

  // Streamed pairs read two more planes of `rows` and of `activated`: see codecs/limbs.cuh.
  LAGUNA_INLINE int planes() const { return method == Method::kStream && scales.any_pair ? 3 : 1; }
  LAGUNA_INLINE int64_t row_plane_bytes() const { return int64_t(row_count()) * row_copies() * hidden * sizeof(Half); }
  LAGUNA_INLINE int64_t activated_plane_bytes() const { return int64_t(routes) * width * sizeof(Half); }

  // The host does not know the tiles. At worst every run adds one that is not full.
  LAGUNA_INLINE int most_tiles(int positions) const {
    const int tiles = positions / tile_rows + runs();
    return tiles < positions ? tiles : positions;
  }
};

// Inputs are below 2^12 and decoded weights below 23, so this keeps any sum within fp16.
// As a power of two it changes no rounding.
inline float headroom_for(int depth) { return std::exp2(std::ceil(std::log2(2.0f * depth))); }

// One tier in a GEMM. An expert has `parts` matrices there, each with its own inputs. Work is
// counted out as if all had the sizes of the largest; what a smaller one lacks is skipped.
struct Matrices {
  Tier tier;
  int parts, blocks, steps;
};

// Gate and up, or down, for the tiles of some chunks.
struct Gemm {
  Matrices hot, tail;
  bool is_down;
  bool plan_is_ready;  // before the previous kernel has finished
  int first_block;     // of down's window
  int first_chunk, end_chunk;
  int base_position;  // the first that the buffers hold

  const uint8_t* inputs;
  int64_t plane_bytes;
  const float* input_sums;
  int input_blocks;          // of one row
  const int* input_rows;     // null if the inputs lie in tiles
  int first_row;             // the first that the buffers hold
  const int* input_vectors;  // null unless the tail's inputs are shared
  int first_shared_copy;

  void* results;
  int result_stride;  // elements a position
  float headroom;
  int* work_counter;
};

constexpr int kStreamRows = 8, kShortRows = 64, kTallRows = 192;  // the tiles that ops/schedule.py chooses from
constexpr int kSmallTallRows = 144;                               // on a card with 100 KB of shared memory
constexpr bool kIsForSmallCard = (LAGUNA_ARCH > 80 && LAGUNA_ARCH < 90) || LAGUNA_ARCH >= 120;
// Hopper's end a little lower, or ptxas finds no registers for the next operands and serialises every MMA.
constexpr int kHopperShortRows = 56, kHopperTallRows = 184, kHopperInt8Rows = 176;

void find_massive_rows(const Call& call, cudaStream_t stream);
void plan_routes(const Call& call, cudaStream_t stream);
void stage_rows(const Call& call, int chunk, cudaStream_t stream);
void stage_tiles(const Call& call, int chunk, cudaStream_t stream);
void activate(const Call& call, int chunk, cudaStream_t stream);
void combine(const Call& call, const Gemm& down, cudaStream_t stream);
void cast(const float* values, void* out, int64_t count, bool is_bfloat16, cudaStream_t stream);

// Each is a source of its own, so that they compile side by side.
using GemmLauncher = void(const Call& call, const Gemm& gemm, cudaStream_t stream);
GemmLauncher stream_gate_up, stream_down, stream_small_gate_up, stream_small_down;
GemmLauncher tiled_short, tiled_tall, tiled_int8, hopper_short, hopper_tall, hopper_int8;

using DecodeLauncher = void(const Call& call, const Gemm& gate_up, const Gemm& down, cudaStream_t stream);
DecodeLauncher decode_gate_up, decode_down, decode_plain_down;

// The tallest tile, up to `wanted`, that the portable kernel has room for on this card.
int portable_tile_rows(int wanted, const Card& card);

void run_layer(const Call& call, cudaStream_t stream);

}  // namespace laguna
