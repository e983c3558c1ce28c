// The two functions that sglang_laguna/ops/cuda.py calls, which has checked their arguments.
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/function.h>

#include "call.h"

namespace laguna {
namespace {

using tvm::ffi::Array;
using tvm::ffi::Shape;
using tvm::ffi::Tensor;
using tvm::ffi::TensorView;

template <class Element>
void point(Element*& pointer, TensorView tensor, int64_t offset = 0) {
  pointer = reinterpret_cast<Element*>(static_cast<char*>(tensor.data_ptr()) + tensor.byte_offset() + offset);
}

// Tensors come in the order of the quant-info's fields, and an empty tier has none.
Tier tier_of(const Array<Tensor>& tensors) {
  Tier tier{};
  if (tensors.empty()) return tier;
  point(tier.slots, tensors[0]);
  point(tier.gate_up, tensors[1]);
  point(tier.down, tensors[2]);
  point(tier.multipliers, tensors[3]);
  return tier;
}

ChannelScales scales_of(const Array<Tensor>& tail) {
  ChannelScales scales{};
  if (tail.empty()) return scales;
  point(scales.gate_up_in, tail[4]);
  point(scales.gate_up_out, tail[5]);
  point(scales.down_in, tail[6]);
  point(scales.down_out, tail[7]);
  return scales;
}

template <class... Elements>
void carve(TensorView scratch, const Shape& offsets, Elements*&... regions) {
  TVM_FFI_ICHECK_EQ(offsets.size(), sizeof...(regions));
  int index = 0;
  (point(regions, scratch, offsets[index++]), ...);
}

void run(TensorView x, TensorView router_weights, TensorView ids, TensorView out, Array<Tensor> hot, Array<Tensor> tail,
         int experts, int width, int slices, double swiglu_limit, double routed_scale, bool weight_on_input,
         int method, int tile_rows, int chunk_routes, int window_blocks, TensorView scratch, Shape offsets,
         int multiprocessors, int64_t stream) {
  Call call{};
  point(call.x, x);
  point(call.router_weights, router_weights);
  point(call.ids, ids);
  point(call.out, out);
  call.ids_are_int64 = ids.dtype().bits == 64;
  call.weight_on_input = weight_on_input;
  call.top_k = ids.size(1);
  call.routes = ids.numel();
  call.routes_per_output = out.ndim() == 3 ? 1 : call.top_k;
  call.swiglu_limit = swiglu_limit;
  call.routed_scale = routed_scale;

  call.experts = experts;
  call.hidden = x.size(1);
  call.width = width;
  call.slices = slices;
  call.hot = tier_of(hot);
  call.tail = tier_of(tail);
  call.scales = scales_of(tail);

  call.method = Method(method);
  call.tile_rows = tile_rows;
  call.chunk_routes = chunk_routes;
  call.chunks = ceil_div(call.routes, chunk_routes);
  call.window_blocks = window_blocks;
  call.windows = ceil_div(call.hidden / kBlock, window_blocks);
  call.multiprocessors = multiprocessors;

  Plan& plan = call.plan;
  carve(scratch, offsets, plan.counts, plan.tail_tiles, plan.tickets, plan.marks, plan.tiles, plan.seats, plan.positions,
        call.scaled, call.row_factors, call.input_factors, call.output_factors, call.activated, call.projected, call.staged, call.terms);
  run_layer(call, reinterpret_cast<cudaStream_t>(stream));
}

void cast_output(TensorView values, TensorView out, int64_t stream) {
  const float* source;
  void* target;
  point(source, values);
  point(target, out);
  cast(source, target, values.numel(), reinterpret_cast<cudaStream_t>(stream));
}

}  // namespace
}  // namespace laguna

TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, laguna::run);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(cast, laguna::cast_output);
