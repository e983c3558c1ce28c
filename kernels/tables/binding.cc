// The function that sglang_laguna/ops/rows.py calls.
#include <tvm/ffi/function.h>

#include "host/fields.h"
#include "tables/lookup.h"

namespace laguna {
namespace {

using tvm::ffi::TensorView;

constexpr DLDataType kInt16{kDLInt, 16, 1};

void read_code(Lookup& lookup, const Fields& code) {
  lookup.bits = code.get<int>("bits"), lookup.width = code.get<int>("width");
  if (code.get<bool>("is_rotated")) {
    lookup.rings = (lookup.width + kRotatedRing - 1) / kRotatedRing, lookup.ring_values = kRotatedRing;
    code.point(lookup.signs, "signs", {lookup.rings, kRotatedRing});
  } else {
    lookup.rings = 1, lookup.ring_values = lookup.width, lookup.heads = code.size("bias", 0);
    code.point(lookup.bias, "bias", {lookup.heads, lookup.width});
    code.point(lookup.starts, "starts", {lookup.heads});
    TVM_FFI_ICHECK_GT(lookup.heads, 0);
  }
  TVM_FFI_ICHECK(0 < lookup.bits && lookup.bits <= 8 && lookup.ring_values * lookup.bits % 16 == 0);
  TVM_FFI_ICHECK(0 < lookup.ring_values && lookup.ring_values <= kMostRingValues);
}

void decode_rows(TensorView codes, Fields::Map code, TensorView ids, int64_t first_id,
                 tvm::ffi::Optional<TensorView> places, TensorView out, int64_t stream) {
  Lookup lookup{};
  read_code(lookup, Fields(code));
  const int words = lookup.rings * (1 + lookup.ring_values * lookup.bits / 16);
  lookup.codes = checked<const uint16_t>("codes", codes, kInt16, {kAnySize, words});
  lookup.ids = checked<const int64_t>("ids", ids, kInt64, {kAnySize});
  lookup.rows = codes.size(0), lookup.count = ids.size(0), lookup.first_id = first_id;
  if (places.has_value()) lookup.places = checked<const int64_t>("places", places.value(), kInt64, {lookup.count});
  lookup.type = has_type(out, kFloat32)   ? RowType::kFloat32
                : has_type(out, kFloat16) ? RowType::kFloat16
                                          : RowType::kBfloat16;
  const DLDataType type = lookup.type == RowType::kBfloat16 ? kBfloat16 : out.dtype();
  lookup.out = checked<void>("out", out, type, {lookup.count, lookup.width});
  TVM_FFI_ICHECK_LE(lookup.count * lookup.rings, INT32_MAX);
  if (lookup.count) look_up(lookup, reinterpret_cast<cudaStream_t>(stream));
}

}  // namespace
}  // namespace laguna

TVM_FFI_DLL_EXPORT_TYPED_FUNC(decode_rows, laguna::decode_rows);
