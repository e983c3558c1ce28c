// Launching, and every instruction that needs PTX. Nothing here is newer than sm_80 unless guarded.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace laguna {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
};

template <class Kernel>
void allow_shared_bytes(Kernel kernel, int bytes) {
  constexpr int kAllowedByDefault = 44 * 1024;  // leaves room for static shared memory
  if (bytes > kAllowedByDefault) check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
}

template <class Kernel>
int resident_blocks(Kernel kernel, int threads, int shared_bytes) {
  int blocks = 0;
  allow_shared_bytes(kernel, shared_bytes);
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes));
  return blocks;
}

inline int multiprocessor_shared_bytes() {
  int device = 0, bytes = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device));
  return bytes;
}

// By programmatic dependent launch: the kernel may start while its predecessor runs. A call's first kernel
// calls `pdl_wait` before all else, and before `pdl_release`, so the others can count on the call's inputs.
template <class Kernel, class... Arguments>
void launch(Kernel kernel, Grid grid, cudaStream_t stream, const Arguments&... arguments) {
  allow_shared_bytes(kernel, grid.shared_bytes);
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid.blocks, dim3(grid.threads), size_t(grid.shared_bytes),
                                  stream,      &overlap,           LAGUNA_ARCH >= 90};
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Returns once the previous kernel has finished and its writes are visible.
__device__ __forceinline__ void pdl_wait() {
#if LAGUNA_ARCH >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void pdl_release() {
#if LAGUNA_ARCH >= 90
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ __forceinline__ uint8_t* shared_memory() {
  extern __shared__ __align__(128) uint8_t bytes[];
  return bytes;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// (value & mask) ^ flip. Left to itself the compiler spends two instructions on two constants.
__device__ __forceinline__ uint32_t mask_and_flip(uint32_t value, uint32_t mask, uint32_t flip) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(value), "r"(mask), "r"(flip));
  return result;
}

// Left to itself the compiler turns a branch round some sums into a choice of each one's addend.
__device__ __forceinline__ void add_in_place(int& sum, int value) { asm volatile("add.s32 %0, %0, %1;" : "+r"(sum) : "r"(value)); }
__device__ __forceinline__ void add_in_place(float& sum, float value) { asm volatile("add.f32 %0, %0, %1;" : "+f"(sum) : "f"(value)); }

// sum + the dot product of four unsigned bytes and four signed ones.
__device__ __forceinline__ uint32_t dot_bytes(uint32_t unsigned_bytes, uint32_t signed_bytes, int sum) {
  uint32_t result;
  asm("dp4a.u32.s32 %0, %1, %2, %3;" : "=r"(result) : "r"(unsigned_bytes), "r"(signed_bytes), "r"(sum));
  return result;
}

// Two fp16 numbers a word, each rounded once.
__device__ __forceinline__ uint32_t multiply_add_halves(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// sums += a (16 x 16) times b (16 x 8), fp16 operands.
__device__ __forceinline__ void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The product alone, rounded to fp16.
__device__ __forceinline__ uint2 mma_halves(const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  uint2 product;
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%8,%8};"
      : "=r"(product.x), "=r"(product.y)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(0));
  return product;
}

// sums += a (16 x 32) times b (32 x 8), signed bytes.
__device__ __forceinline__ void mma(int (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same, with a's bytes unsigned.
__device__ __forceinline__ void mma_unsigned(int (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Four 8 x 8 fp16 matrices; lane l names row l % 8 of matrix l / 8.
__device__ __forceinline__ void load_matrices(uint32_t (&matrices)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(shared_address(row))
               : "memory");
}

// Starts a 16-byte copy into shared memory. No L2 hint: ptxas 13.0 makes illegal instructions of it.
__device__ __forceinline__ void copy_async(void* target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)), "l"(source) : "memory");
}

// Predicated, where the compiler would branch round each one.
__device__ __forceinline__ void copy_async_if(bool wanted, void* target, const void* source) {
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %2, 0; @wanted cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(
                   shared_address(target)),
               "l"(source), "r"(uint32_t(wanted))
               : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Starts to bring the 128-byte line at an address into L2.
__device__ __forceinline__ void prefetch_line(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// Counts one of `count` arrivals, and leaves the counter at zero after the last, which sees what the others wrote.
__device__ __forceinline__ bool arrives_last(uint32_t* counter, uint32_t count) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(count - 1) : "memory");
  return before == count - 1;
}

// Past L1, for what another thread block of this kernel wrote.
__device__ __forceinline__ float4 load_from_l2(const float4* source) { return __ldcg(source); }

// L2 evicts these lines first.
__device__ __forceinline__ void store_streaming(void* target, uint2 value) { __stcs(static_cast<uint2*>(target), value); }

// Stores in that row, if there are so many. Predicated, where the compiler would branch round each one.
template <int kRow>
__device__ __forceinline__ void store_row(void* first, uint32_t row_bytes, int rows, uint2 value) {
  asm volatile(
      "{ .reg .pred wanted; .reg .b64 target; setp.gt.s32 wanted, %2, %3; mad.wide.u32 target, %1, %3, %0;\n"
      "@wanted st.global.v2.u32 [target], {%4,%5}; }" ::"l"(first),
      "r"(row_bytes), "r"(rows), "n"(kRow), "r"(value.x), "r"(value.y));
}

__device__ __forceinline__ void add_to_global(float* target, float4 values) {
#if LAGUNA_ARCH >= 90
  asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(target), "f"(values.x), "f"(values.y),
               "f"(values.z), "f"(values.w)
               : "memory");
#else
  atomicAdd(target, values.x);
  atomicAdd(target + 1, values.y);
  atomicAdd(target + 2, values.z);
  atomicAdd(target + 3, values.w);
#endif
}

}  // namespace laguna
