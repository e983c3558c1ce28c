// The function that sglang_laguna/ops/residency/cache.py calls.
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>

#include "host/fields.h"
#include "offload/cache.h"

namespace laguna {
namespace {

using tvm::ffi::Optional;
using tvm::ffi::Tensor;

Cache read_cache(const Fields& fields) {
  const auto ints = [&](const char* name, std::initializer_list<int64_t> shape) {
    const auto tensor = fields.get<Tensor>(name);
    return checked<int>(name, tensor, kInt32, shape);
  };
  const auto longs = [&](const char* name, std::initializer_list<int64_t> shape) {
    const auto tensor = fields.get<Tensor>(name);
    return checked<int64_t>(name, tensor, kInt64, shape);
  };
  Cache cache{};
  const int experts = cache.experts = fields.size("sizes", 0);
  cache.use_score = fields.get<int>("use_score");
  cache.decay_shift = fields.get<int>("decay_shift");
  // A score and an expert's number share a word.
  TVM_FFI_ICHECK_LE(experts, 1 << kExpertBits);
  TVM_FFI_ICHECK_LE(int64_t(cache.use_score + 1) << cache.decay_shift, 1 << (32 - kExpertBits));
  cache.sizes = ints("sizes", {experts});
  cache.entries = ints("entries", {experts, 2});
  cache.homes = longs("homes", {experts});
  cache.places = longs("places", {experts});
  cache.addresses = longs("addresses", {experts});
  cache.offsets = longs("offsets", {kAnySize});
  cache.scores = ints("scores", {experts});
  cache.transfers = reinterpret_cast<Transfer*>(longs("transfers", {experts, 3}));
  cache.transfer_count = ints("transfer_count", {1});
  cache.totals = longs("totals", {kTotals});
  cache.host_totals = reinterpret_cast<int64_t*>(fields.get<int64_t>("host_totals"));
  cache.staging = fields.get<int64_t>("staging");
  return cache;
}

void fetch(Fields::Map state, Optional<Tensor> ids, Optional<Tensor> live_routes, bool learns, int64_t stream) {
  Wanted wanted{};
  wanted.learns = learns;
  if (ids) {
    const Tensor given = *ids;
    wanted.ids_are_int64 = has_type(given, kInt64);
    wanted.ids = checked<const void>("ids", given, wanted.ids_are_int64 ? kInt64 : kInt32, {kAnySize, kAnySize});
    wanted.routes = given.numel();
  }
  if (live_routes) {
    const Tensor count = *live_routes;
    wanted.live_routes = checked<const int>("live_routes", count, kInt32, {1});
  }
  fetch_experts(read_cache(Fields(state)), wanted, reinterpret_cast<cudaStream_t>(stream));
}

}  // namespace
}  // namespace laguna

TVM_FFI_DLL_EXPORT_TYPED_FUNC(fetch, laguna::fetch);
