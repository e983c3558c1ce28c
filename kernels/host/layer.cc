// The order of the kernels in one layer call.
#include <algorithm>

#include "call.h"

namespace laguna {
namespace {

Gemm gate_up_gemm(const Call& call, int chunk) {
  const auto matrices = [&](const Tier& tier) {
    return Matrices{tier, tier.gate_up_parts(), (tier.paired ? 2 : 1) * tier.slice_blocks, call.hidden / kStep};
  };
  Gemm gemm{matrices(call.hot), matrices(call.tail)};
  gemm.first_chunk = chunk;
  gemm.end_chunk = chunk + 1;
  gemm.base_position = chunk * call.chunk_routes;
  gemm.input_sums = call.input_sums;
  if (call.staging == Staging::kInTiles) {
    gemm.plan_is_ready = true;
    gemm.inputs = call.tile_inputs;
    gemm.input_blocks = call.route_copies() * call.hidden_blocks();
  } else {
    gemm.inputs = call.rows, gemm.plane_bytes = call.row_plane_bytes();
    gemm.input_blocks = call.row_copies() * call.hidden_blocks();
    gemm.input_rows = call.plan.input_rows;
    gemm.first_row = call.first_row(chunk);
  }
  if (call.staging == Staging::kByToken) {
    gemm.input_vectors = call.scales.input_vectors;
    gemm.first_shared_copy = call.first_shared_copy();
  }
  gemm.results = call.projected;
  gemm.result_stride = 2 * call.width;
  gemm.headroom = 1 / call.gate_up_headroom;
  gemm.work_counter = call.plan.work_counters + chunk;
  return gemm;
}

Gemm down_gemm(const Call& call, int window) {
  const int first = window * call.window_blocks, blocks = std::min(call.window_blocks, call.hidden_blocks() - first);
  const auto matrices = [&](const Tier& tier) {
    return Matrices{tier, tier.slices, blocks, tier.slice_blocks * kBlockSteps};
  };
  Gemm gemm{matrices(call.hot), matrices(call.tail)};
  gemm.is_down = gemm.plan_is_ready = true;
  gemm.first_block = first;
  gemm.end_chunk = call.chunks;
  gemm.inputs = call.activated, gemm.plane_bytes = call.activated_plane_bytes();
  gemm.input_sums = call.activated_sums;
  gemm.input_blocks = call.width_blocks();
  gemm.results = call.terms;
  gemm.result_stride = call.most_slices() * blocks * kBlock;
  gemm.headroom = 1 / call.down_headroom;
  gemm.work_counter = call.plan.work_counters + call.chunks + window;
  return gemm;
}

GemmLauncher* tiled_launcher(const Call& call) {
  const bool tall = call.tile_rows > kShortRows;
#if LAGUNA_INT8 && LAGUNA_ARCH == 90
  if (call.int8 && call.method == Method::kHopper) return hopper_int8;
#endif
#if LAGUNA_INT8
  if (call.int8) return tiled_int8;
#endif
#if LAGUNA_ARCH == 90
  if (call.method == Method::kHopper) return tall ? hopper_tall : hopper_short;
#endif
  return tall ? tiled_tall : tiled_short;
}

}  // namespace

void run_layer(const Call& call, cudaStream_t stream) {
  if (call.method == Method::kDecode) {
    const Gemm gate_up = gate_up_gemm(call, 0), down = down_gemm(call, 0);
    decode_gate_up(call, gate_up, down, stream);
    return (call.is_plain() ? decode_plain_down : decode_down)(call, gate_up, down, stream);
  }
  const bool streams = call.method == Method::kStream, small = call.card.is_small();
  if (call.int8) find_massive_rows(call, stream);
  if (!call.skips_plan_kernel()) plan_routes(call, stream);
  for (int chunk = 0; chunk < call.chunks; ++chunk) {
    if (chunk == 0 || call.staging == Staging::kByPosition) stage_rows(call, chunk, stream);
    if (call.staging == Staging::kInTiles) stage_tiles(call, chunk, stream);
    (!streams ? tiled_launcher(call)
     : small  ? stream_small_gate_up
              : stream_gate_up)(call, gate_up_gemm(call, chunk), stream);
    activate(call, chunk, stream);
  }
  if (streams) return (small ? stream_small_down : stream_down)(call, down_gemm(call, 0), stream);
  for (int window = 0; window < call.windows; ++window) {
    const Gemm down = down_gemm(call, window);
    tiled_launcher(call)(call, down, stream);
    combine(call, down, stream);
  }
}

}  // namespace laguna
