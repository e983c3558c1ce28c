// The functions that sglang_laguna/convert/quantizers/gpu_search.py calls.
#include <tvm/ffi/function.h>

#include "host/fields.h"
#include "search/search.h"

namespace laguna {
namespace {

using tvm::ffi::TensorView;

void search(TensorView tiles, TensorView values, double scale, double reach, int half_bits, TensorView history,
            TensorView states, int64_t stream) {
  Search search{};
  search.tiles = checked<const float>("tiles", tiles, kFloat32, {kAnySize, kRingWeights});
  search.values = checked<const Half>("values", values, kFloat16, {kAnySize, kStates});
  search.count = tiles.size(0), search.width = values.size(0), search.half_bits = half_bits;
  search.scale = scale, search.reach = reach;
  const int size = history_size(search.width, half_bits);
  if (!size)
    TVM_FFI_THROW(ValueError) << "The search has no kernel for " << half_bits / 2.0 << " bits of this codebook";
  search.history = checked<Half>("history", history, kFloat16, {kAnySize, size});
  search.states = checked<int>("states", states, kInt32, {search.count, kRingWeights / search.width});
  search.blocks = history.size(0);
  TVM_FFI_ICHECK(history.numel() <= UINT32_MAX && (search.blocks || !search.count));
  if (search.count) search_tiles(search, reinterpret_cast<cudaStream_t>(stream));
}

}  // namespace
}  // namespace laguna

TVM_FFI_DLL_EXPORT_TYPED_FUNC(history_size, laguna::history_size);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(search, laguna::search);
