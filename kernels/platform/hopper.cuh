// Hopper's asynchronous instructions: transaction barriers, bulk copies and warpgroup MMAs.
#pragma once

#include <platform/device.cuh>

namespace laguna {

// A phase ends when all arrivals and all expected bytes are in.
struct Barrier {
  uint64_t state;

  __device__ void initialise(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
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

__device__ __forceinline__ void begin_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_mmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void await_mmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Names rows of 128 swizzled bytes from a 1024-byte boundary. Adding 2 moves 16 inputs along.
__device__ __forceinline__ uint64_t describe_rows(const void* rows) {
  constexpr uint64_t kSwizzle128 = 1ull << 62, kEightRowsApart = (1024ull >> 4) << 32, kUnusedStride = 1ull << 16;
  return kSwizzle128 | kEightRowsApart | kUnusedStride | (shared_address(rows) & 0x3FFFF) >> 4;
}

// warpgroup_mma(sums, a, rows): sums += a (64 x 16, in registers) times the rows (16 x n).
// The instruction lists every accumulator, so each n is spelled out.
#define LAGUNA_GROUP(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define LAGUNA_SUMS_8 LAGUNA_GROUP(0)
#define LAGUNA_SUMS_16 LAGUNA_SUMS_8, LAGUNA_GROUP(1)
#define LAGUNA_SUMS_24 LAGUNA_SUMS_16, LAGUNA_GROUP(2)
#define LAGUNA_SUMS_32 LAGUNA_SUMS_24, LAGUNA_GROUP(3)
#define LAGUNA_SUMS_40 LAGUNA_SUMS_32, LAGUNA_GROUP(4)
#define LAGUNA_SUMS_48 LAGUNA_SUMS_40, LAGUNA_GROUP(5)
#define LAGUNA_SUMS_56 LAGUNA_SUMS_48, LAGUNA_GROUP(6)
#define LAGUNA_SUMS_64 LAGUNA_SUMS_56, LAGUNA_GROUP(7)
#define LAGUNA_SUMS_72 LAGUNA_SUMS_64, LAGUNA_GROUP(8)
#define LAGUNA_SUMS_80 LAGUNA_SUMS_72, LAGUNA_GROUP(9)
#define LAGUNA_SUMS_88 LAGUNA_SUMS_80, LAGUNA_GROUP(10)
#define LAGUNA_SUMS_96 LAGUNA_SUMS_88, LAGUNA_GROUP(11)
#define LAGUNA_SUMS_104 LAGUNA_SUMS_96, LAGUNA_GROUP(12)
#define LAGUNA_SUMS_112 LAGUNA_SUMS_104, LAGUNA_GROUP(13)
#define LAGUNA_SUMS_120 LAGUNA_SUMS_112, LAGUNA_GROUP(14)
#define LAGUNA_SUMS_128 LAGUNA_SUMS_120, LAGUNA_GROUP(15)
#define LAGUNA_SUMS_136 LAGUNA_SUMS_128, LAGUNA_GROUP(16)
#define LAGUNA_SUMS_144 LAGUNA_SUMS_136, LAGUNA_GROUP(17)
#define LAGUNA_SUMS_152 LAGUNA_SUMS_144, LAGUNA_GROUP(18)
#define LAGUNA_SUMS_160 LAGUNA_SUMS_152, LAGUNA_GROUP(19)
#define LAGUNA_SUMS_168 LAGUNA_SUMS_160, LAGUNA_GROUP(20)
#define LAGUNA_SUMS_176 LAGUNA_SUMS_168, LAGUNA_GROUP(21)
#define LAGUNA_SUMS_184 LAGUNA_SUMS_176, LAGUNA_GROUP(22)
#define LAGUNA_SUMS_192 LAGUNA_SUMS_184, LAGUNA_GROUP(23)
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
#define LAGUNA_NAMES_192 LAGUNA_NAMES_184 ",%92,%93,%94,%95"
#define LAGUNA_WARPGROUP_MMA(n, operands)                                                                        \
  __device__ __forceinline__ void warpgroup_mma(float(&sums)[n / 8][4], const uint32_t(&a)[4], uint64_t rows) { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" LAGUNA_NAMES_##n "}, " operands     \
                 ", 1, 1, 1, 0;"                                                                                 \
                 : LAGUNA_SUMS_##n                                                                               \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(rows));                                       \
  }

LAGUNA_WARPGROUP_MMA(16, "{%8,%9,%10,%11}, %12")
LAGUNA_WARPGROUP_MMA(24, "{%12,%13,%14,%15}, %16")
LAGUNA_WARPGROUP_MMA(32, "{%16,%17,%18,%19}, %20")
LAGUNA_WARPGROUP_MMA(40, "{%20,%21,%22,%23}, %24")
LAGUNA_WARPGROUP_MMA(48, "{%24,%25,%26,%27}, %28")
LAGUNA_WARPGROUP_MMA(56, "{%28,%29,%30,%31}, %32")
LAGUNA_WARPGROUP_MMA(64, "{%32,%33,%34,%35}, %36")
LAGUNA_WARPGROUP_MMA(80, "{%40,%41,%42,%43}, %44")
LAGUNA_WARPGROUP_MMA(96, "{%48,%49,%50,%51}, %52")
LAGUNA_WARPGROUP_MMA(112, "{%56,%57,%58,%59}, %60")
LAGUNA_WARPGROUP_MMA(128, "{%64,%65,%66,%67}, %68")
LAGUNA_WARPGROUP_MMA(144, "{%72,%73,%74,%75}, %76")
LAGUNA_WARPGROUP_MMA(152, "{%76,%77,%78,%79}, %80")
LAGUNA_WARPGROUP_MMA(160, "{%80,%81,%82,%83}, %84")
LAGUNA_WARPGROUP_MMA(168, "{%84,%85,%86,%87}, %88")
LAGUNA_WARPGROUP_MMA(176, "{%88,%89,%90,%91}, %92")
LAGUNA_WARPGROUP_MMA(192, "{%96,%97,%98,%99}, %100")

}  // namespace laguna
