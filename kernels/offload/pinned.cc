// Host memory that kernels can read at the host's own addresses. torch's is rounded up to a power of two.
#include <cuda_runtime_api.h>
#include <tvm/ffi/function.h>

namespace laguna {
namespace {

// Zero if there is none.
int64_t allocate_pinned(int64_t bytes) {
  void* address = nullptr;
  if (cudaHostAlloc(&address, bytes, cudaHostAllocMapped | cudaHostAllocPortable) == cudaSuccess)
    return reinterpret_cast<int64_t>(address);
  cudaGetLastError();
  return 0;
}

void free_pinned(int64_t address) { cudaFreeHost(reinterpret_cast<void*>(address)); }

}  // namespace
}  // namespace laguna

TVM_FFI_DLL_EXPORT_TYPED_FUNC(allocate_pinned, laguna::allocate_pinned);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(free_pinned, laguna::free_pinned);
