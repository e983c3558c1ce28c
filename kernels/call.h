// What the kernels of one layer call share, and their launchers.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "layout.h"

namespace laguna {

using Half = uint16_t;  // fp16 bits

// Up to `tile_rows` consecutive positions of the sorted routes, all of one expert.
struct alignas(16) Tile {
  int slot, first, rows, hot;
};

// The route at one position, and its tile.
struct alignas(16) Seat {
  int route, slot, first;
  int16_t rows, hot;
};

// Where a chunk begins.
struct alignas(8) Mark {
  int tile, position;
};

// Routes sorted by expert, the tail before the hot tier. Routes that add nothing are left out.
struct Plan {
  static constexpr int kMaxPlanners = 32;

  int* counts;  // [planner][expert]
  int* tail_tiles;
  int* tickets;  // one work counter for each product launch
  Mark* marks;   // [chunks + 1]
  Tile* tiles;
  Seat* seats;
  int* positions;  // by route; -1 if left out
};

struct Tier {
  const int* slots;  // by expert id; -1 if elsewhere. Null if the tier is empty.
  const uint8_t* gate_up;
  const uint8_t* down;
  const float* multipliers;  // [slot][gate, up, down][slice]; a hot expert is one slice
};

// The tail's suh and svh.
struct ChannelScales {
  const Half* gate_up_in;   // [slot][gate, up][slice][hidden], in staged order
  const Half* gate_up_out;  // [slot][gate, up][width]
  const Half* down_in;      // [slot][width]
  const Half* down_out;     // [slot][slice][hidden]
};

enum class Method { kStream, kTiled, kHopper };

struct Call {
  const void* x;
  const void* ids;
  const float* router_weights;
  float* out;
  bool ids_are_int64, weight_on_input;
  int routes, top_k;
  int routes_per_output;  // top_k, or 1 to keep the routes apart
  float swiglu_limit, routed_scale;

  int experts, hidden, width, slices;
  Tier hot, tail;
  ChannelScales scales;

  Method method;
  int tile_rows;
  int chunk_routes, chunks;  // gate and up run on this many positions at a time
  int window_blocks, windows;  // down runs on this many blocks of outputs at a time
  int multiprocessors;

  Plan plan;
  Half* scaled;           // x, each row brought into fp16's range, in staged order
  float* row_factors;     // undoes that
  float* input_factors;   // by position: turns a gate or up result into its true value
  float* output_factors;  // likewise for down, the router's weight included
  Half* staged;           // a chunk's inputs, one copy for each matrix that reads them
  void* projected;        // a chunk's gate and up results: fp32 if streamed, else fp16
  Half* activated;        // all inputs of down
  Half* terms;            // a window's down results

  LAGUNA_INLINE int rows() const { return routes / top_k; }
  LAGUNA_INLINE int outputs() const { return routes / routes_per_output; }
  LAGUNA_INLINE int staged_stride() const { return tail.slots ? 2 * slices * hidden : hidden; }
  // A tile belongs to the chunk in which it starts, and may reach past that chunk's end.
  LAGUNA_INLINE int chunk_capacity() const { return chunks > 1 ? chunk_routes + tile_rows : routes; }
  // The host does not know the tiles. At worst every expert adds one that is not full.
  LAGUNA_INLINE int most_tiles(int positions) const {
    const int tiles = positions / tile_rows + experts;
    return tiles < positions ? tiles : positions;
  }
};

// One tier's weights in a product, [slot][part][block][step]. Each part has its own inputs.
struct Matrices {
  const uint8_t* weights;
  int parts, blocks, steps;
  int first_block, live_blocks;  // the blocks of each part to compute
};

// Gate and up, or down, for the tiles between two marks.
struct Product {
  Matrices hot, tail;
  const Half* inputs;
  void* results;
  int input_stride, result_stride;  // elements a position
  int base_position;                // the position at the start of both buffers
  int first_mark, last_mark;
  float headroom;
  int* ticket;
};

// Inputs are below 2^12 and decoded weights below 23, so this keeps any sum within fp16.
LAGUNA_INLINE float inverse_headroom(int depth) { return 2.0f * depth; }

void plan_routes(const Call& call, cudaStream_t stream);
void scale_rows(const Call& call, cudaStream_t stream);
void stage_inputs(const Call& call, int chunk, cudaStream_t stream);
void activate(const Call& call, int chunk, cudaStream_t stream);
void combine(const Call& call, const Product& down, cudaStream_t stream);
void stream_gate_up(const Call& call, const Product& product, cudaStream_t stream);
void stream_down(const Call& call, const Product& product, cudaStream_t stream);
void tiled_product(const Call& call, const Product& product, cudaStream_t stream);
void hopper_product(const Call& call, const Product& product, cudaStream_t stream);
void run_layer(const Call& call, cudaStream_t stream);
void cast(const float* values, void* out, int64_t count, cudaStream_t stream);

}  // namespace laguna
