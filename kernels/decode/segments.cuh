// How a thread block of a few tokens' GEMM finds its work. Every one sorts the routes for itself, with one warp.
#pragma once

#include "decode/room.h"
#include "decode/shares.h"
#include "gemm/parts.cuh"
#include "routing/routes.cuh"

namespace laguna {
namespace {

struct DecodeGemm {
  Gemm gemm;
  int parts, units;                  // the most that a tile has
  Shares shares[kDecodeRoutes + 1];  // by the number of tiles, which only the device knows
};

struct Decode {
  DecodeGemm gate_up, down;
  DecodeRoom room;
  int tile_rows;
  bool merges_routes;  // if not, route r is tile r, live or not, and nothing has to be sorted
};

struct RouteTile {
  int16_t slot;
  bool hot;
  uint8_t rows, routes[kLimbRows];
};

// Consecutive squares of one matrix.
struct Segment {
  const uint8_t* weights;
  const Half *suh, *svh;  // null in the hot tier
  float multipliers[2];   // down's, or gate's and up's
  int codec, step_bytes, squares;
  int depth;               // the matrix's blocks of inputs
  int block, input_block;  // of the first square
  int first_unit;          // the number of the matrix's first block among all tiles'
  int first_channel;       // of the slice
  int result_block, result_step;
  // Down's, for gate and up: where the slice's first block starts among their squares, and its number.
  int source_squares[2], source_units[2], source_step;
  int source_share;  // their squares a thread block
  RouteTile tile;
  bool is_first_slice;
};

constexpr int kListedSegments = kWarp / 2;

struct Work {
  RouteTile tiles[kDecodeRoutes];
  float router_weights[kDecodeRoutes];
  Segment segments[kListedSegments];
  int tile_count, segment_count;
  bool is_listed;  // to its end
};

// For numbers below 2^21. It takes a third of an integer division's time.
__device__ __forceinline__ int quotient(int a, int b) { return int(__fdividef(a + 0.5f, b)); }

// Its slot is -1 if the route adds nothing here.
__device__ __forceinline__ RouteTile lone_tile(const Call& call, int route, int expert) {
  const int hot_slot = expert >= 0 && call.hot.slots ? call.hot.slots[expert] : -1;
  const int tail_slot = expert >= 0 && call.tail.slots ? call.tail.slots[expert] : -1;
  return {int16_t(max(hot_slot, tail_slot)), hot_slot >= 0, 1, {uint8_t(route)}};
}

// A tile is up to `tile_rows` routes of one expert. Lane l looks after routes l and l + 32.
__device__ __forceinline__ void list_tiles(const Call& call, int tile_rows, Work& work, int lane) {
  static_assert(kDecodeRoutes == 2 * kWarp);
  int experts[2];
  uint64_t alike[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) experts[i] = routed_expert(call, min(lane + i * kWarp, call.routes - 1));
  RouteTile lone[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (lane + i * kWarp >= call.routes) experts[i] = -1;
    lone[i] = lone_tile(call, 0, experts[i]);
  }
  alike[0] = __match_any_sync(kAllLanes, experts[0]);
#pragma unroll 1
  for (int route = kWarp; route < call.routes; ++route) {
    const int expert = __shfl_sync(kAllLanes, experts[1], route);
    const uint64_t same = __ballot_sync(kAllLanes, experts[0] == expert) |
                          uint64_t(__ballot_sync(kAllLanes, experts[1] == expert)) << kWarp;
    if (experts[0] == expert) alike[0] = same;
    if (experts[1] == expert) alike[1] = same;
  }
  int count = 0;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int route = lane + i * kWarp, slot = lone[i].slot;
    uint64_t later = alike[i] >> route << route;
    const bool leads = slot >= 0 && (__popcll(alike[i] ^ later) & (tile_rows - 1)) == 0;
    const uint32_t leaders = __ballot_sync(kAllLanes, leads);
    if (leads) {
      RouteTile& tile = work.tiles[count + __popc(leaders & ((1u << lane) - 1))];
      int rows = 0;
#pragma unroll 1
      for (; later && rows < tile_rows; later &= later - 1) tile.routes[rows++] = __ffsll(later) - 1;
      tile.slot = slot, tile.hot = lone[i].hot, tile.rows = rows;
    }
    count += __popc(leaders);
  }
  if (lane == 0) work.tile_count = count;
  __syncwarp();
}

// Where the results of gate and up lie that a slice of down reads.
__device__ __forceinline__ void find_sources(Segment& segment, const DecodeGemm& source, int tiles, int tile,
                                             int slice) {
  const Matrices& sizes = segment.tile.hot ? source.gemm.hot : source.gemm.tail;
  const int tile_squares = source.shares[tiles].tile_squares, part_squares = quotient(tile_squares, sizes.parts);
  const bool paired = sizes.tier.paired;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int part = paired ? slice : 2 * slice + i, block = paired ? i : 0;
    segment.source_squares[i] = tile * tile_squares + part * part_squares + block * (sizes.steps / kBlockSteps);
    segment.source_units[i] = tile * source.units + part * sizes.blocks + block;
  }
  segment.source_step = paired ? 2 : 1, segment.source_share = source.shares[tiles].squares;
}

// Lane l tries the thread block's matrix number `tried + l`, counted from the start of its first tile.
template <bool kIsDown, class Await>
__device__ __forceinline__ void list_segments(const Call& call, const Decode& decode, Work& work, int tried, int lane,
                                              Await await_routes) {
  const int tiles = decode.merges_routes ? work.tile_count : call.routes;
  const DecodeGemm& own = kIsDown ? decode.down : decode.gate_up;
  const Shares shares = own.shares[tiles];
  const int begin = blockIdx.x * shares.squares, end = min(begin + shares.squares, tiles * shares.tile_squares);
  const int later_tiles = quotient(tried + lane, own.parts), part_index = tried + lane - later_tiles * own.parts;
  const int tile_index = quotient(begin, shares.tile_squares) + later_tiles,
            tile_start = tile_index * shares.tile_squares;
  if (lane == kListedSegments) work.is_listed = tile_start >= end;
  Segment segment{};
  RouteTile& tile = segment.tile;
  const bool is_own = lane < kListedSegments && tile_start < end;
  if (decode.merges_routes) {
    if (is_own) tile = work.tiles[tile_index];
  } else {
    await_routes();
    if (is_own) tile = lone_tile(call, tile_index, routed_expert(call, tile_index));
  }
  if (is_own && tile.slot >= 0) {
    const Matrices& sizes = tile.hot ? own.gemm.hot : own.gemm.tail;
    const Part part(own.gemm, tile.hot, tile.slot, min(part_index, sizes.parts - 1));
#pragma unroll
    for (int i = 0; i < 2; ++i)
      segment.multipliers[i] = sizes.tier.multipliers[part.slice * kProjections + (kIsDown ? kDown : i)];
    const ChannelScales& scales = call.scales;
    const int vector = tile.hot  ? 0
                       : kIsDown ? scales.output_vectors[part.slice]
                                 : scales.input_vectors[2 * part.slice + part.projection];
    const int start = tile_start + part_index * quotient(shares.tile_squares, sizes.parts),
              first = max(begin - start, 0);
    segment.depth = part.steps / kBlockSteps;
    if (part_index < sizes.parts) segment.squares = min(end - start, part.blocks * segment.depth) - first;
    segment.weights = part.weights + int64_t(first) * (kBlockSteps * part.step_bytes);
    segment.codec = part.codec, segment.step_bytes = part.step_bytes;
    segment.block = quotient(first, max(segment.depth, 1)), segment.input_block = first - segment.block * segment.depth;
    if constexpr (kIsDown) {
      segment.first_channel = part.input_block * kBlock, segment.is_first_slice = part_index == 0;
      find_sources(segment, decode.gate_up, tiles, tile_index, part_index);
      if (!tile.hot) {
        segment.suh = scales.down_in + int64_t(tile.slot) * call.width + segment.first_channel;
        segment.svh = scales.down_out + int64_t(vector) * call.hidden;
      }
    } else {
      segment.first_unit = tile_index * own.units + part_index * sizes.blocks;
      segment.result_block = part.result_block, segment.result_step = part.result_step;
      if (!tile.hot) {
        segment.suh = scales.gate_up_in + int64_t(vector) * call.hidden;
        segment.svh = scales.gate_up_out + int64_t(tile.slot) * 2 * call.width;
      }
    }
  }
  const uint32_t found = __ballot_sync(kAllLanes, segment.squares > 0);
  if (segment.squares > 0) work.segments[__popc(found & ((1u << lane) - 1))] = segment;
  if (lane == 0) work.segment_count = __popc(found);
}

}  // namespace
}  // namespace laguna
