// Hopper's asynchronous instructions: transaction barriers, bulk copies and warpgroup MMAs.
// Later cards have the first two as well.
#pragma once

#include <platform/device.cuh>

namespace laguna {

// Orders this thread's stores to shared memory before bulk copies that start later.
__device__ __forceinline__ void fence_bulk_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A phase ends when all arrivals and all expected bytes are in.
struct Barrier {
  uint64_t state;

  __device__ void initialise(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    fence_bulk_copies();
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's `copy_async`s so far are done.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ void await(int parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

__device__ __forceinline__ void copy_bulk(void* target, const void* source, int bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(target)),
               "l"(source), "r"(bytes), "r"(shared_address(&barrier))
               : "memory");
}

// The same for bytes that are read once. L2 evicts them first, and so keeps the tables, inputs and code.
__device__ __forceinline__ void copy_bulk_streaming(void* target, const void* source, int bytes, Barrier& barrier) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(
          shared_address(target)),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

// Only one warpgroup of a thread block may use it.
__device__ __forceinline__ void sync_warpgroup() { asm volatile("barrier.sync 1, 128;" ::: "memory"); }

// True in one lane. Unlike a test of the lane's number, it lets a bulk copy compile to one instruction.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

template <int kCount>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Keeps the compiler from moving work on a register across the volatile instructions around it.
__device__ __forceinline__ void pin(uint32_t& value) { asm volatile("" : "+r"(value)); }
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)); }
__device__ __forceinline__ void pin(uint32_t (&v)[4]) { asm volatile("" : "+r"(v[0]), "+r"(v[1]), "+r"(v[2]), "+r"(v[3])); }
__device__ __forceinline__ void pin(int (&v)[4]) { asm volatile("" : "+r"(v[0]), "+r"(v[1]), "+r"(v[2]), "+r"(v[3])); }
__device__ __forceinline__ void pin(float (&v)[4]) { asm volatile("" : "+f"(v[0]), "+f"(v[1]), "+f"(v[2]), "+f"(v[3])); }

// Zeroes registers here and now. A zero that several codecs' loops share is copied from register to register.
__device__ __forceinline__ void clear(int (&v)[4]) {
  asm volatile("mov.b32 %0, 0; mov.b32 %1, 0; mov.b32 %2, 0; mov.b32 %3, 0;" : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]));
}
__device__ __forceinline__ void clear(float (&v)[4]) {
  asm volatile("mov.b32 %0, 0; mov.b32 %1, 0; mov.b32 %2, 0; mov.b32 %3, 0;" : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3]));
}

__device__ __forceinline__ void begin_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_mmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void await_mmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Names swizzled rows that start on a 1024-byte boundary. Adding 1 moves 16 bytes along.
__device__ __forceinline__ uint32_t describe_rows(const void* rows) {
  constexpr uint32_t kUnusedStride = 1 << 16;
  return kUnusedStride | (shared_address(rows) & 0x3FFFF) >> 4;
}

// The descriptor's upper half: the swizzle, and how far apart groups of eight rows lie.
template <int kRowBytes>
constexpr uint64_t kRowLayout = uint64_t((kRowBytes == 128 ? 1u : 2u) << 30 | 8 * kRowBytes >> 4) << 32;

// warpgroup_mma(sums, a, rows): sums += a (64 outputs, in registers) times 32 bytes of each of n rows,
// as fp16 or as int8. The instruction lists every accumulator, so each n is spelled out.
#define LAGUNA_GROUP(kind, i) kind(sums[i][0]), kind(sums[i][1]), kind(sums[i][2]), kind(sums[i][3])
#define LAGUNA_SUMS_8(kind) LAGUNA_GROUP(kind, 0)
#define LAGUNA_SUMS_16(kind) LAGUNA_SUMS_8(kind), LAGUNA_GROUP(kind, 1)
#define LAGUNA_SUMS_24(kind) LAGUNA_SUMS_16(kind), LAGUNA_GROUP(kind, 2)
#define LAGUNA_SUMS_32(kind) LAGUNA_SUMS_24(kind), LAGUNA_GROUP(kind, 3)
#define LAGUNA_SUMS_40(kind) LAGUNA_SUMS_32(kind), LAGUNA_GROUP(kind, 4)
#define LAGUNA_SUMS_48(kind) LAGUNA_SUMS_40(kind), LAGUNA_GROUP(kind, 5)
#define LAGUNA_SUMS_56(kind) LAGUNA_SUMS_48(kind), LAGUNA_GROUP(kind, 6)
#define LAGUNA_SUMS_64(kind) LAGUNA_SUMS_56(kind), LAGUNA_GROUP(kind, 7)
#define LAGUNA_SUMS_72(kind) LAGUNA_SUMS_64(kind), LAGUNA_GROUP(kind, 8)
#define LAGUNA_SUMS_80(kind) LAGUNA_SUMS_72(kind), LAGUNA_GROUP(kind, 9)
#define LAGUNA_SUMS_88(kind) LAGUNA_SUMS_80(kind), LAGUNA_GROUP(kind, 10)
#define LAGUNA_SUMS_96(kind) LAGUNA_SUMS_88(kind), LAGUNA_GROUP(kind, 11)
#define LAGUNA_SUMS_104(kind) LAGUNA_SUMS_96(kind), LAGUNA_GROUP(kind, 12)
#define LAGUNA_SUMS_112(kind) LAGUNA_SUMS_104(kind), LAGUNA_GROUP(kind, 13)
#define LAGUNA_SUMS_120(kind) LAGUNA_SUMS_112(kind), LAGUNA_GROUP(kind, 14)
#define LAGUNA_SUMS_128(kind) LAGUNA_SUMS_120(kind), LAGUNA_GROUP(kind, 15)
#define LAGUNA_SUMS_136(kind) LAGUNA_SUMS_128(kind), LAGUNA_GROUP(kind, 16)
#define LAGUNA_SUMS_144(kind) LAGUNA_SUMS_136(kind), LAGUNA_GROUP(kind, 17)
#define LAGUNA_SUMS_152(kind) LAGUNA_SUMS_144(kind), LAGUNA_GROUP(kind, 18)
#define LAGUNA_SUMS_160(kind) LAGUNA_SUMS_152(kind), LAGUNA_GROUP(kind, 19)
#define LAGUNA_SUMS_168(kind) LAGUNA_SUMS_160(kind), LAGUNA_GROUP(kind, 20)
#define LAGUNA_SUMS_176(kind) LAGUNA_SUMS_168(kind), LAGUNA_GROUP(kind, 21)
#define LAGUNA_SUMS_184(kind) LAGUNA_SUMS_176(kind), LAGUNA_GROUP(kind, 22)
#define LAGUNA_NAMES_8 "%0,%1,%2,%3"
#define LAGUNA_NAMES_16 LAGUNA_NAMES_8 ",%4,%5,%6,%7"
#define LAGUNA_NAMES_24 LAGUNA_NAMES_16 ",%8,%9,%10,%11"
#define LAGUNA_NAMES_32 LAGUNA_NAMES_24 ",%12,%13,%14,%15"
#define LAGUNA_NAMES_40 LAGUNA_NAMES_32 ",%16,%17,%18,%19"
#define LAGUNA_NAMES_48 LAGUNA_NAMES_40 ",%20,%21,%22,%23"
#define LAGUNA_NAMES_56 LAGUNA_NAMES_48 ",%24,%25,%26,%27"
#define LAGUNA_NAMES_64 LAGUNA_NAMES_56 ",%28,%29,%30,%31"
#define LAGUNA_NAMES_72 LAGUNA_NAMES_64 ",%32,%33,%34,%35"
#define LAGUNA_NAMES_80 LAGUNA_NAMES_72 ",%36,%37,%38,%39"
#define LAGUNA_NAMES_88 LAGUNA_NAMES_80 ",%40,%41,%42,%43"
#define LAGUNA_NAMES_96 LAGUNA_NAMES_88 ",%44,%45,%46,%47"
#define LAGUNA_NAMES_104 LAGUNA_NAMES_96 ",%48,%49,%50,%51"
#define LAGUNA_NAMES_112 LAGUNA_NAMES_104 ",%52,%53,%54,%55"
#define LAGUNA_NAMES_120 LAGUNA_NAMES_112 ",%56,%57,%58,%59"
#define LAGUNA_NAMES_128 LAGUNA_NAMES_120 ",%60,%61,%62,%63"
#define LAGUNA_NAMES_136 LAGUNA_NAMES_128 ",%64,%65,%66,%67"
#define LAGUNA_NAMES_144 LAGUNA_NAMES_136 ",%68,%69,%70,%71"
#define LAGUNA_NAMES_152 LAGUNA_NAMES_144 ",%72,%73,%74,%75"
#define LAGUNA_NAMES_160 LAGUNA_NAMES_152 ",%76,%77,%78,%79"
#define LAGUNA_NAMES_168 LAGUNA_NAMES_160 ",%80,%81,%82,%83"
#define LAGUNA_NAMES_176 LAGUNA_NAMES_168 ",%84,%85,%86,%87"
#define LAGUNA_NAMES_184 LAGUNA_NAMES_176 ",%88,%89,%90,%91"
#define LAGUNA_WARPGROUP_MMA(Sum, kind, shape, flags, n, operands)                                            \
  template <int kRowBytes>                                                                                    \
  __device__ __forceinline__ void warpgroup_mma(Sum(&sums)[n / 8][4], const uint32_t(&a)[4], uint32_t rows) { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n shape " {" LAGUNA_NAMES_##n "}, " operands flags      \
                 : LAGUNA_SUMS_##n(kind)                                                                      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(kRowLayout<kRowBytes> | rows));            \
  }
#define LAGUNA_HALF_MMA(n, operands) LAGUNA_WARPGROUP_MMA(float, "+f", "k16.f32.f16.f16", ", 1, 1, 1, 0;", n, operands)
// int8 has no odd multiples of 8 above 24.
#define LAGUNA_BOTH_MMAS(n, operands) \
  LAGUNA_HALF_MMA(n, operands) LAGUNA_WARPGROUP_MMA(int, "+r", "k32.s32.s8.s8", ", 1;", n, operands)

LAGUNA_HALF_MMA(8, "{%4,%5,%6,%7}, %8")
LAGUNA_BOTH_MMAS(16, "{%8,%9,%10,%11}, %12")
LAGUNA_HALF_MMA(24, "{%12,%13,%14,%15}, %16")
LAGUNA_BOTH_MMAS(32, "{%16,%17,%18,%19}, %20")
LAGUNA_HALF_MMA(40, "{%20,%21,%22,%23}, %24")
LAGUNA_BOTH_MMAS(48, "{%24,%25,%26,%27}, %28")
LAGUNA_HALF_MMA(56, "{%28,%29,%30,%31}, %32")
LAGUNA_BOTH_MMAS(64, "{%32,%33,%34,%35}, %36")
LAGUNA_HALF_MMA(72, "{%36,%37,%38,%39}, %40")
LAGUNA_BOTH_MMAS(80, "{%40,%41,%42,%43}, %44")
LAGUNA_HALF_MMA(88, "{%44,%45,%46,%47}, %48")
LAGUNA_BOTH_MMAS(96, "{%48,%49,%50,%51}, %52")
LAGUNA_BOTH_MMAS(112, "{%56,%57,%58,%59}, %60")
LAGUNA_BOTH_MMAS(128, "{%64,%65,%66,%67}, %68")
LAGUNA_BOTH_MMAS(144, "{%72,%73,%74,%75}, %76")
LAGUNA_HALF_MMA(152, "{%76,%77,%78,%79}, %80")
LAGUNA_BOTH_MMAS(160, "{%80,%81,%82,%83}, %84")
LAGUNA_HALF_MMA(168, "{%84,%85,%86,%87}, %88")
LAGUNA_BOTH_MMAS(176, "{%88,%89,%90,%91}, %92")
LAGUNA_HALF_MMA(184, "{%92,%93,%94,%95}, %96")

}  // namespace laguna
