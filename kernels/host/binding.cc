// The functions that sglang_laguna/ops/cuda.py calls.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>

#include <algorithm>
#include <cmath>

#include "host/fields.h"
#include "host/workspace.h"
#include "masked_rows.h"

namespace laguna {
namespace {

using tvm::ffi::Optional;
using tvm::ffi::String;
using tvm::ffi::Tensor;
using tvm::ffi::TensorView;

Tier read_tier(const Fields& fields, const Call& call) {
  Tier tier{};
  if (fields.empty()) return tier;
  const int64_t slots = fields.size("spans", 0);
  tier.slot_count = slots;
  tier.slices = fields.size("spans", 1);
  TVM_FFI_ICHECK_LE(tier.slices, Tier::kMaxSlices);
  tier.slice_blocks = fields.get<int>("slice_blocks");
  tier.paired = fields.get<bool>("paired");
  tier.gated = fields.get<bool>("gated");
  if (fields.get<bool>("biased")) {
    fields.point(tier.gate_up_biases, "gate_up_biases", {slots, 2, call.width});
    fields.point(tier.down_biases, "down_biases", {slots, call.hidden});
  }
  fields.point(tier.slots, "slots", {call.experts});
  fields.point(tier.weights, "weights", {kAnySize});
  fields.point(tier.spans, "spans", {slots, tier.slices, 2});
  fields.point(tier.offsets, "offsets", {slots, tier.slices, kProjections});
  fields.point(tier.codecs, "codecs", {slots, tier.slices, kProjections});
  fields.point(tier.multipliers, "multipliers", {slots, tier.slices, kProjections});
  return tier;
}

ChannelScales read_scales(const Fields& tail, const Call& call) {
  ChannelScales scales{};
  if (tail.empty()) return scales;
  const int64_t slots = tail.size("spans", 0), slices = call.tail.slices;
  scales.shared_inputs = tail.get<bool>("shared_inputs") ? tail.size("gate_up_in", 0) : 0;
  scales.shared_outputs = tail.get<bool>("shared_outputs");
  scales.any_linear = tail.get<bool>("any_linear"), scales.any_pair = tail.get<bool>("any_pair");
  const int64_t inputs = scales.shared_inputs ? scales.shared_inputs : slots * slices * 2;
  tail.point(scales.gate_up_in, "gate_up_in", {inputs, call.hidden});
  tail.point(scales.gate_up_out, "gate_up_out", {slots, 2, call.width});
  tail.point(scales.down_in, "down_in", {slots, call.width});
  tail.point(scales.down_out, "down_out", {scales.shared_outputs ? kAnySize : slots * slices, call.hidden});
  tail.point(scales.input_vectors, "input_vectors", {slots, slices, 2});
  tail.point(scales.output_vectors, "output_vectors", {slots, slices});
  tail.point(scales.linear_inputs, "linear_inputs", {inputs});
  tail.point(scales.linear_downs, "linear_downs", {slots, slices});
  tail.point(scales.linear_experts, "linear_experts", {slots});
  return scales;
}

Activation read_activation(const Fields& fields, const Call& call) {
  return {choice_of<Activation::Function>(fields.get<String>("function"), {{"silu", Activation::kSilu},
                                                                           {"gelu", Activation::kGelu},
                                                                           {"gelu_tanh", Activation::kGeluTanh},
                                                                           {"relu2", Activation::kSquaredRelu}}),
          call.hot.gated || call.tail.gated,
          float(fields.get<double>("gate_limit")),
          float(fields.get<double>("up_limit")),
          float(fields.get<double>("sharpness")),
          float(fields.get<double>("offset"))};
}

// Everything that decides the workspace's layout.
struct Setup {
  Call call{};
  int64_t reused_bytes;
  int guard_bytes;

  Setup(const Fields& layer, const Fields& schedule, int rows, int top_k)
      : reused_bytes(schedule.get<int64_t>("reused_bytes")), guard_bytes(schedule.get<int>("guard_bytes")) {
    call.top_k = top_k;
    call.routes = call.expected_routes = rows * top_k;
    call.experts = layer.get<int>("num_experts");
    call.hidden = layer.get<int>("hidden");
    call.width = layer.get<int>("width");
    call.gate_up_headroom = headroom_for(call.hidden);
    call.down_headroom = headroom_for(call.width);
    const Fields hot(layer.get<Fields::Map>("hot")), tail(layer.get<Fields::Map>("tail"));
    call.hot = read_tier(hot, call);
    call.tail = read_tier(tail, call);
    call.scales = read_scales(tail, call);

    call.card = {schedule.get<int>("multiprocessors"), schedule.get<int>("shared_bytes")};
    call.method = choice_of<Method>(schedule.get<String>("method"), {{"decode", Method::kDecode},
                                                                     {"stream", Method::kStream},
                                                                     {"tiled", Method::kTiled},
                                                                     {"hopper", Method::kHopper}});
    call.staging = choice_of<Staging>(schedule.get<String>("staging"), {{"by_token", Staging::kByToken},
                                                                        {"by_route", Staging::kByRoute},
                                                                        {"by_position", Staging::kByPosition},
                                                                        {"in_tiles", Staging::kInTiles}});
    call.int8 = schedule.get<bool>("int8");
    call.massive_share = schedule.get<double>("massive_share");
    call.tile_rows = schedule.get<int>("tile_rows");
    check_schedule();
    if (call.method == Method::kTiled) call.tile_rows = portable_tile_rows(call.tile_rows, call.card);
    if (call.method == Method::kHopper)
      call.tile_rows = call.int8 ? kHopperInt8Rows : call.tile_rows == kTallRows ? kHopperTallRows : kHopperShortRows;
  }

  void check_schedule() const {
    if (call.method == Method::kDecode) {
      TVM_FFI_ICHECK(call.routes <= kDecodeRoutes && !call.int8 &&
                     (call.tile_rows == 1 || call.tile_rows == kLimbRows));
      return;
    }
    const bool streams = call.method == Method::kStream, shared = !call.tail.slots || call.scales.shared_inputs;
    TVM_FFI_ICHECK(streams ? call.tile_rows == kStreamRows
                           : call.tile_rows == kShortRows || call.tile_rows == kTallRows);
    TVM_FFI_ICHECK(!call.int8 || call.tile_rows == kTallRows);
    TVM_FFI_ICHECK((call.staging == Staging::kByToken) == shared);
    TVM_FFI_ICHECK(call.staging != Staging::kByRoute || streams);
    TVM_FFI_ICHECK(call.staging != Staging::kByPosition || call.int8);
    TVM_FFI_ICHECK(call.staging != Staging::kInTiles || !(call.int8 || (streams && call.scales.any_linear)));
  }
};

int64_t workspace_bytes(Fields::Map layer, Fields::Map schedule, int rows, int top_k) {
  const Setup setup(Fields(layer), Fields(schedule), rows, top_k);
  return workspace_bound(setup.call, setup.reused_bytes, setup.guard_bytes);
}

Fields::Map workspace_layout(Fields::Map layer, Fields::Map schedule, int rows, int top_k) {
  Setup setup(Fields(layer), Fields(schedule), rows, top_k);
  const WorkspaceLayout layout = lay_out_workspace(setup.call, nullptr, setup.reused_bytes, setup.guard_bytes);
  return {{"bytes", layout.bytes}, {"guards", tvm::ffi::Array<int64_t>(layout.guards)}};
}

// A guess that is a little short would give some thread blocks two rows.
int with_margin(int expected, int most) { return std::max(1, std::min(expected + expected / 4 + 8, most)); }

// False, and nothing is launched, if the scratch is too small.
bool run(TensorView x, TensorView router_weights, TensorView ids, TensorView out, TensorView scratch, Fields::Map layer,
         Fields::Map schedule, Fields::Map option_map, Optional<Tensor> live_rows, int expected_rows, int64_t stream) {
  const int rows = ids.size(0), top_k = ids.size(1);
  Setup setup(Fields(layer), Fields(schedule), rows, top_k);
  Call& call = setup.call;
  TVM_FFI_ICHECK(LAGUNA_INT8 || !call.int8);
  TVM_FFI_ICHECK(call.method != Method::kDecode || !live_rows);
  call.is_bfloat16 = has_type(x, kBfloat16);
  call.ids_are_int64 = has_type(ids, kInt64);
  call.x = checked<const void>("x", x, call.is_bfloat16 ? kBfloat16 : kFloat16, {rows, call.hidden});
  call.ids = checked<const void>("ids", ids, call.ids_are_int64 ? kInt64 : kInt32, {rows, top_k});
  call.router_weights = checked<const float>("router_weights", router_weights, kFloat32, {rows, top_k});
  if (live_rows) {
    TVM_FFI_ICHECK_EQ(top_k, 1);
    const Tensor count = *live_rows;
    call.live_routes = checked<const int>("live_rows", count, kInt32, {1});
    call.expected_routes = with_margin(expected_rows, rows);
  }

  const Fields options(option_map);
  const bool apart = options.get<bool>("no_combine");
  call.routes_per_output = apart ? 1 : top_k;
  call.out = apart ? checked<float>("out", out, kFloat32, {rows, top_k, call.hidden})
                   : checked<float>("out", out, kFloat32, {rows, call.hidden});
  call.weight_on_input = options.get<bool>("weight_on_input");
  call.activation = read_activation(Fields(options.get<Fields::Map>("activation")), call);
  call.routed_scale = options.get<double>("routed_scale");

  uint8_t* bytes = checked<uint8_t>("scratch", scratch, kUint8, {kAnySize});
  if (lay_out_workspace(call, bytes, setup.reused_bytes, setup.guard_bytes).bytes > scratch.numel()) return false;
  run_layer(call, reinterpret_cast<cudaStream_t>(stream));
  return true;
}

void cast_output(TensorView values, TensorView out, int64_t stream) {
  const bool is_bfloat16 = has_type(out, kBfloat16);
  const int64_t count = values.numel();
  cast(checked<const float>("values", values, kFloat32, {count}),
       checked<void>("out", out, is_bfloat16 ? kBfloat16 : kFloat16, {count}), count, is_bfloat16,
       reinterpret_cast<cudaStream_t>(stream));
}

// `values` has the model's dtype, or bytes of FP8.
MaskedRows read_masked(TensorView values, DLDataType type, TensorView counts, TensorView rows, int expected_rows) {
  const int experts = counts.numel(), most_rows = rows.size(0), hidden = rows.size(1);
  TVM_FFI_ICHECK_EQ(hidden % kBlock, 0);
  return {checked<void>("values", values, type, {experts, kAnySize, hidden}),
          checked<const int>("masked_m", counts, kInt32, {experts}),
          experts,
          int(values.size(1)),
          hidden,
          most_rows,
          with_margin(expected_rows, most_rows)};
}

void gather_masked_rows(TensorView values, Optional<Tensor> scale_words, TensorView counts, TensorView x,
                        TensorView weights, TensorView ids, TensorView live_rows, int expected_rows, int64_t stream) {
  const DLDataType type = has_type(x, kBfloat16) ? kBfloat16 : kFloat16;
  MaskedRows masked = read_masked(values, scale_words ? kUint8 : type, counts, x, expected_rows);
  masked.is_bfloat16 = has_type(x, kBfloat16);
  Fp8Scales scales{};
  if (scale_words) {
    const Tensor words = *scale_words;
    scales = {reinterpret_cast<const uint32_t*>(static_cast<char*>(words.data_ptr()) + words.byte_offset()),
              {words.stride(0), words.stride(1), words.stride(2)},
              has_type(words, kInt32)};
  }
  const int rows = masked.most_rows;
  gather_masked(masked, scales, checked<Half>("x", x, type, {rows, masked.hidden}),
                checked<int>("ids", ids, kInt32, {rows, 1}), checked<float>("weights", weights, kFloat32, {rows, 1}),
                checked<int>("live_rows", live_rows, kInt32, {1}), reinterpret_cast<cudaStream_t>(stream));
}

void scatter_masked_rows(TensorView totals, TensorView counts, TensorView out, int expected_rows, int64_t stream) {
  const bool is_bfloat16 = has_type(out, kBfloat16);
  MaskedRows masked = read_masked(out, is_bfloat16 ? kBfloat16 : kFloat16, counts, totals, expected_rows);
  masked.is_bfloat16 = is_bfloat16;
  scatter_masked(masked, checked<const float>("totals", totals, kFloat32, {masked.most_rows, masked.hidden}),
                 reinterpret_cast<cudaStream_t>(stream));
}

}  // namespace
}  // namespace laguna

TVM_FFI_DLL_EXPORT_TYPED_FUNC(workspace_bytes, laguna::workspace_bytes);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(workspace_layout, laguna::workspace_layout);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, laguna::run);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(cast, laguna::cast_output);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(gather_masked, laguna::gather_masked_rows);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(scatter_masked, laguna::scatter_masked_rows);
