// The functions that sglang_laguna/ops/linear_kernels.py calls.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/function.h>

#include "decode/room.h"
#include "host/fields.h"
#include "linear/product.h"

namespace laguna {
namespace {

using tvm::ffi::TensorView;

Linear read_linear(const Fields& fields) {
  Linear linear{};
  linear.input_blocks = fields.size("suh", 1) / kBlock;
  for (const Fields::Map& map : fields.get<tvm::ffi::Array<Fields::Map>>("parts")) {
    TVM_FFI_ICHECK_LT(linear.part_count, Linear::kMaxParts);
    const Fields given(map);
    LinearPart& part = linear.parts[linear.part_count++];
    part.blocks = given.size("weights", 0), part.step_bytes = given.size("weights", 2);
    given.point(part.weights, "weights", {part.blocks, linear.input_blocks * kBlockSteps, part.step_bytes});
    part.codec = given.get<int>("codec"), part.multiplier = given.get<double>("multiplier");
    part.first_block = linear.blocks, part.first_pair = linear.pairs;
    linear.blocks += part.blocks, linear.pairs += ceil_div(part.blocks, 2);
  }
  fields.point(linear.suh, "suh", {linear.part_count, linear.input_blocks * kBlock});
  fields.point(linear.svh, "svh", {linear.blocks * kBlock});
  fields.point(linear.targets, "targets", {linear.blocks * kBlock});
  if (fields.size("bias", 0)) fields.point(linear.bias, "bias", {linear.blocks * kBlock});
  return linear;
}

// Rows may lie any multiple of `alignment` elements apart.
template <class Element>
Element* rows_of(const char* name, TensorView tensor, int alignment) {
  char* start = static_cast<char*>(tensor.data_ptr()) + tensor.byte_offset();
  if (tensor.ndim() != 2 || (tensor.size(1) > 1 && tensor.stride(1) != 1) ||
      (tensor.size(0) > 1 && (tensor.stride(0) % alignment || tensor.stride(0) > INT32_MAX)) ||
      reinterpret_cast<uintptr_t>(start) % (alignment * tensor.dtype().bits / 8))
    TVM_FFI_THROW(ValueError) << "The kernels cannot take this shape, stride or address of " << name;
  return reinterpret_cast<Element*>(start);
}

enum class LinearMethod { kFewRows, kTiled, kHopper };

struct Setup {
  Product product{};
  LinearMethod method;

  Setup(const Fields& linear, const Fields& schedule, int rows) {
    product.linear = read_linear(linear);
    product.rows = rows;
    product.card = {schedule.get<int>("multiprocessors"), schedule.get<int>("shared_bytes")};
    product.splits = schedule.get<int>("splits"), product.tile_rows = schedule.get<int>("tile_rows");
    product.headroom = headroom_for(product.linear.input_blocks * kBlock);
    method = choice_of<LinearMethod>(
        schedule.get<tvm::ffi::String>("method"),
        {{"few_rows", LinearMethod::kFewRows}, {"tiled", LinearMethod::kTiled}, {"hopper", LinearMethod::kHopper}});
    TVM_FFI_ICHECK(0 < product.splits && product.splits <= product.linear.input_blocks);
    if (method == LinearMethod::kFewRows) TVM_FFI_ICHECK_LE(product.tile_rows, kDecodeRows);
    else TVM_FFI_ICHECK_LE(product.tile_rows, method == LinearMethod::kHopper ? kHopperTallRows : kLinearTallRows);
    TVM_FFI_ICHECK(LAGUNA_ARCH == 90 || method != LinearMethod::kHopper);
  }

  // Points the product's buffers into `scratch`, and returns the bytes that they take.
  int64_t lay_out(uint8_t* scratch) {
    int64_t bytes = 0;
    const auto take = [&](auto*& buffer, int64_t count) {
      buffer =
          reinterpret_cast<std::remove_reference_t<decltype(buffer)>>(reinterpret_cast<uintptr_t>(scratch) + bytes);
      bytes += (count * sizeof *buffer + 255) / 256 * 256;
    };
    const Linear& linear = product.linear;
    const int64_t rows = product.rows, row_terms = product.splits * linear.blocks * kBlock;
    if (method == LinearMethod::kFewRows) {
      if (product.splits > 1) take(product.partials, product.tiles() * product.tile_rows * row_terms);
      return bytes;
    }
    take(product.work_counter, 1);
    take(product.factors, rows * linear.part_count);
    take(product.input_sums, rows * linear.part_count * linear.input_blocks);
    take(product.tile_inputs, rows * linear.part_count * linear.input_blocks * kInputBlockBytes);
    take(product.terms, rows * row_terms);
    return bytes;
  }

  void multiply_tiles(cudaStream_t stream) const {
    Gemm gemm{};
    gemm.inputs = product.tile_inputs, gemm.input_sums = product.input_sums;
    gemm.input_blocks = product.linear.part_count * product.linear.input_blocks;
    gemm.result_stride = product.splits * product.linear.blocks * kBlock;
    gemm.plan_is_ready = true;
    gemm.headroom = 1 / product.headroom, gemm.work_counter = product.work_counter;
    ProductLauncher* launcher = product.tile_rows > kShortRows ? linear_tiled_tall : linear_tiled_short;
#if LAGUNA_ARCH == 90
    if (method == LinearMethod::kHopper)
      launcher = product.tile_rows > kHopperShortRows ? linear_hopper_tall : linear_hopper_short;
#endif
    stage_inputs(product, stream);
    launcher(product, gemm, stream);
    add_terms(product, stream);
  }
};

int64_t scratch_bytes(Fields::Map linear, Fields::Map schedule, int rows) {
  return Setup(Fields(linear), Fields(schedule), rows).lay_out(nullptr);
}

void multiply(TensorView x, int first_input, TensorView out, TensorView scratch, TensorView arrivals,
              Fields::Map linear, Fields::Map schedule, int64_t stream) {
  const Fields fields(linear);
  Setup setup(fields, Fields(schedule), x.size(0));
  Product& product = setup.product;
  product.x = rows_of<const Half>("x", x, 4), product.out = rows_of<void>("out", out, 1);
  product.x_stride = x.stride(0), product.out_stride = out.stride(0);
  product.out_is_aligned =
      out.stride(0) % 4 == 0 && reinterpret_cast<uintptr_t>(product.out) % (out.dtype().bits / 2) == 0;
  product.first_input = first_input, product.inputs = x.size(1);
  product.is_bfloat16 = has_type(x, kBfloat16);
  product.out_type = has_type(out, kFloat32) ? OutputType::kFloat32
                     : product.is_bfloat16   ? OutputType::kBfloat16
                                             : OutputType::kFloat16;
  TVM_FFI_ICHECK(product.is_bfloat16 || has_type(x, kFloat16));
  TVM_FFI_ICHECK(has_type(out, kFloat32) || has_type(out, x.dtype()));
  TVM_FFI_ICHECK(out.size(0) == x.size(0) && out.size(1) >= fields.get<int>("end_target"));
  TVM_FFI_ICHECK(first_input % 4 == 0 && product.inputs % 4 == 0 &&
                 first_input + product.inputs <= product.linear.input_blocks * kBlock);
  TVM_FFI_ICHECK_LE(setup.lay_out(checked<uint8_t>("scratch", scratch, kUint8, {kAnySize})), scratch.numel());
  product.arrivals = checked<uint32_t>("arrivals", arrivals, kInt32, {kAnySize, kDecodeWarps});
  if (setup.method == LinearMethod::kFewRows && product.splits > 1)
    TVM_FFI_ICHECK_LE(product.tiles() * product.linear.blocks, arrivals.size(0));
  if (setup.method == LinearMethod::kFewRows) multiply_few_rows(product, reinterpret_cast<cudaStream_t>(stream));
  else setup.multiply_tiles(reinterpret_cast<cudaStream_t>(stream));
}

void expand_weights(TensorView weights, int first_target, int first_block, int blocks, int multiprocessors,
                    Fields::Map linear, int64_t stream) {
  Expansion expansion{read_linear(Fields(linear))};
  TVM_FFI_ICHECK(0 <= first_block && first_block + blocks <= expansion.linear.blocks);
  expansion.is_bfloat16 = has_type(weights, kBfloat16);
  expansion.weights = checked<Half>("weights", weights, expansion.is_bfloat16 ? kBfloat16 : kFloat16,
                                    {kAnySize, expansion.linear.input_blocks * kBlock});
  expansion.first_block = first_block, expansion.blocks = blocks;
  expansion.first_target = first_target, expansion.targets = weights.size(0);
  expansion.multiprocessors = multiprocessors;
  expand(expansion, reinterpret_cast<cudaStream_t>(stream));
}

}  // namespace
}  // namespace laguna

TVM_FFI_DLL_EXPORT_TYPED_FUNC(scratch_bytes, laguna::scratch_bytes);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(multiply, laguna::multiply);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(expand, laguna::expand_weights);
