#include "host/workspace.h"

#include <algorithm>

namespace laguna {
namespace {

constexpr int64_t kAlignment = 256;

int64_t pieces(int64_t total, int64_t size) { return (total + size - 1) / size; }

// What gate and up need for each position of a chunk.
int64_t position_bytes(const Call& call) {
  const bool stages_chunks = call.staging == Staging::kByPosition || call.staging == Staging::kInTiles;
  return 2 * call.width * sizeof(Half) +
         (stages_chunks ? call.route_copies() * call.hidden_blocks() * kInputBlockBytes : 0);
}

// A thread block takes two blocks of outputs, so windows go by pairs.
int64_t pair_bytes(const Call& call) { return int64_t(call.routes) * call.most_slices() * 2 * kBlock * sizeof(Half); }
int hidden_pairs(const Call& call) { return ceil_div(call.hidden_blocks(), 2); }

// The largest chunk and window that the budget allows. Both grow with the batch, in bytes.
void take_largest_turns(Call& call, int64_t reused_bytes) {
  const bool whole = call.method == Method::kStream || call.method == Method::kDecode;
  const int64_t positions = std::max<int64_t>(reused_bytes / position_bytes(call), call.tile_rows);
  call.chunk_routes = whole ? call.routes : std::min<int64_t>(call.routes, positions);
  call.chunks = ceil_div(call.routes, call.chunk_routes);
  const int pairs =
      whole ? hidden_pairs(call) : std::clamp<int64_t>(reused_bytes / pair_bytes(call), 1, hidden_pairs(call));
  call.window_blocks = std::min(2 * pairs, call.hidden_blocks());
  call.windows = ceil_div(call.hidden_blocks(), call.window_blocks);
}

void even_out_turns(Call& call) {
  if (call.chunks > 1) call.chunk_routes = std::max(ceil_div(call.routes, call.chunks), call.tile_rows);
  call.chunks = ceil_div(call.routes, call.chunk_routes);
  call.window_blocks = std::min(2 * ceil_div(hidden_pairs(call), call.windows), call.hidden_blocks());
  call.windows = ceil_div(call.hidden_blocks(), call.window_blocks);
}

WorkspaceLayout place_buffers(Call& call, uint8_t* scratch, int64_t term_bytes, int guard_bytes) {
  WorkspaceLayout layout{};
  int64_t next = 0;
  const auto place = [&](auto*& buffer, int64_t count) {
    buffer = reinterpret_cast<std::remove_reference_t<decltype(buffer)>>(reinterpret_cast<uintptr_t>(scratch) + next);
    const int64_t end = next + count * sizeof(*buffer);
    if (guard_bytes > 0) layout.guards.push_back(end);
    next = pieces(end + guard_bytes, kAlignment) * kAlignment;
    layout.bytes = std::max(layout.bytes, next);
  };
  if (call.method == Method::kDecode) {
    // See `partial_sums` in decode/experts.cuh.
    const int64_t units =
        2 * std::max(call.hot.slices * call.hot.slice_blocks, call.tail.slices * call.tail.slice_blocks);
    float* sums;
    place(sums, (call.decode_blocks() + call.routes * units) * call.decode_rows() * kBlock);
    call.projected = sums;
    return layout;
  }
  const int64_t routes = call.routes, capacity = call.chunk_capacity(),
                rows = int64_t(call.row_count()) * call.row_copies();
  const int64_t tile_blocks =
      call.staging == Staging::kInTiles ? capacity * call.route_copies() * call.hidden_blocks() : 0;
  const bool streams = call.method == Method::kStream, sums = call.scales.any_linear && !streams;

  Plan& plan = call.plan;
  place(plan.counts, Plan::kMaxPlanners * call.runs());
  place(plan.class_starts, kTileClasses + 1);
  place(plan.work_counters, call.chunks + hidden_pairs(call));
  place(plan.chunk_starts, call.chunks + 1);
  place(plan.tiles, call.most_tiles(call.routes));
  place(plan.sorted, routes);
  place(plan.input_rows, routes);
  place(plan.positions, routes);
  place(plan.massive, call.tokens());
  place(call.row_factors, rows);
  place(call.output_factors, routes * call.most_slices());
  place(call.activated, call.planes() * call.activated_plane_bytes());
  place(call.activated_sums, sums ? routes * call.width_blocks() : 0);

  // Down's results take the place of what follows, which is dead by then.
  const int64_t reused = next;
  place(call.rows, call.planes() * call.row_plane_bytes());
  place(call.tile_inputs, tile_blocks * kInputBlockBytes);
  place(call.input_sums, sums ? std::max(tile_blocks, rows * call.hidden_blocks()) : 0);
  uint8_t* projected;
  place(projected, capacity * 2 * call.width * (streams ? sizeof(float) : sizeof(Half)));
  call.projected = projected;
  if (guard_bytes == 0) next = reused;
  place(call.terms, streams ? 0 : term_bytes / sizeof(Half));
  return layout;
}

}  // namespace

WorkspaceLayout lay_out_workspace(Call& call, uint8_t* scratch, int64_t reused_bytes, int guard_bytes) {
  take_largest_turns(call, reused_bytes);
  even_out_turns(call);
  return place_buffers(call, scratch, pair_bytes(call) / 2 * call.window_blocks, guard_bytes);
}

int64_t workspace_bound(Call call, int64_t reused_bytes, int guard_bytes) {
  take_largest_turns(call, reused_bytes);
  const int64_t all_terms = pair_bytes(call) / 2 * call.hidden_blocks();
  return place_buffers(call, nullptr, std::min(all_terms, std::max(reused_bytes, pair_bytes(call))), guard_bytes).bytes;
}

}  // namespace laguna
