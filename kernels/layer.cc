// The order of the kernels in one layer call.
#include <algorithm>

#include "call.h"

namespace laguna {
namespace {

Product gate_up_product(const Call& call, int chunk) {
  const int blocks = call.width / kBlock, slice_blocks = blocks / call.slices, steps = call.hidden / kStep;
  Product product{};
  // A hot expert's gate and up read the same inputs, so they are one matrix.
  product.hot = {call.hot.gate_up, 1, 2 * blocks, steps, 0, 2 * blocks};
  product.tail = {call.tail.gate_up, 2 * call.slices, slice_blocks, steps, 0, slice_blocks};
  product.inputs = call.staged;
  product.input_stride = call.staged_stride();
  product.results = call.projected;
  product.result_stride = 2 * call.width;
  product.base_position = chunk * call.chunk_routes;
  product.first_mark = chunk;
  product.last_mark = chunk + 1;
  product.headroom = 1 / inverse_headroom(call.hidden);
  product.ticket = call.plan.tickets + chunk;
  return product;
}

Product down_product(const Call& call, int window) {
  const int blocks = call.hidden / kBlock, steps = call.width / kStep;
  const int first = window * call.window_blocks, live = std::min(call.window_blocks, blocks - first);
  Product product{};
  product.hot = {call.hot.down, 1, blocks, steps, first, live};
  product.tail = {call.tail.down, call.slices, blocks, steps / call.slices, first, live};
  product.inputs = call.activated;
  product.input_stride = call.width;
  product.results = call.terms;
  product.result_stride = call.slices * live * kBlock;
  product.last_mark = call.chunks;
  product.headroom = 1 / inverse_headroom(call.width);
  product.ticket = call.plan.tickets + call.chunks + window;
  return product;
}

void multiply_tiles(const Call& call, const Product& product, cudaStream_t stream) {
#if LAGUNA_ARCH == 90
  if (call.method == Method::kHopper) return hopper_product(call, product, stream);
#endif
  tiled_product(call, product, stream);
}

}  // namespace

void run_layer(const Call& call, cudaStream_t stream) {
  plan_routes(call, stream);
  scale_rows(call, stream);
  if (call.method == Method::kStream) {
    stage_inputs(call, 0, stream);
    stream_gate_up(call, gate_up_product(call, 0), stream);
    activate(call, 0, stream);
    stream_down(call, down_product(call, 0), stream);
    return;
  }
  for (int chunk = 0; chunk < call.chunks; ++chunk) {
    stage_inputs(call, chunk, stream);
    multiply_tiles(call, gate_up_product(call, chunk), stream);
    activate(call, chunk, stream);
  }
  for (int window = 0; window < call.windows; ++window) {
    const Product down = down_product(call, window);
    multiply_tiles(call, down, stream);
    combine(call, down, stream);
  }
}

}  // namespace laguna
