// Decodes weights into the model's dtype, both rotations and both vectors included, for an ordinary GEMM.
// A thread block takes 128 x 128, and a warp one strip of it.
//
// The rotation of 128 is one of 16, which is an MMA, and three butterflies. The first MMA leaves its result as the
// second needs it, so only the outputs' last two butterflies, between the strips, go through shared memory.
// The butterflies are in fp16, which halves their cost and adds a third of bfloat16's own rounding.
#include "codecs/dispatch.cuh"
#include "linear/product.h"

namespace laguna {
namespace {

constexpr int kThreads = kStrips * kWarp, kResidentBlocks = resident_by_card(5, 3);
constexpr int kRowBytes = kInputBlockBytes + kChunkBytes;  // the padding avoids bank conflicts
constexpr int kSixteens = kBlock / 16;
constexpr float kGain = 16.0f / kBlock;  // both rotations of 16 have entries of 1/4

__device__ __forceinline__ void hadamard_of_16(uint32_t (&operand)[4], int lane) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i % 2 * 8, column = lane % 4 * 2 + i / 2 * 8;
    const auto entry = [&](int odd) { return __popc(row & (column + odd)) % 2 ? 0xB400u : 0x3400u; };
    operand[i] = entry(0) | entry(1) << 16;
  }
}

// Along the first axis, of pairs of fp16.
template <int kCount, int kPairs>
__device__ __forceinline__ void butterflies(uint32_t (&pairs)[kCount][kPairs]) {
#pragma unroll
  for (int distance = 1; distance < kCount; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kCount * kPairs; ++i) {
      if (i / kPairs & distance) continue;
      uint32_t &low = pairs[i / kPairs][i % kPairs], &high = pairs[i / kPairs + distance][i % kPairs];
      const __half2 a = bit_cast<__half2>(low), b = bit_cast<__half2>(high);
      low = bit_cast<uint32_t>(__hadd2(a, b)), high = bit_cast<uint32_t>(__hsub2(a, b));
    }
  }
}

// [sixteen inputs][fragment, half of its outputs, eight inputs], each a pair of outputs.
using Strip = uint32_t[kSixteens][8];

template <class Codec>
__device__ __forceinline__ void decode_strip(Strip& strip, const uint8_t* weights, const uint32_t (&hadamard)[4],
                                             int lane) {
  const Codec steps[kBlockSteps] = {Codec(weights, lane), Codec(weights + Codec::kStepBytes, lane)};
  unrolled<2 * kSixteens>([&](auto i) LAGUNA_INLINED {
    constexpr int kStepIndex = i.value / (2 * kSubsteps), kFragment = i.value / kSubsteps % 2,
                  kSubstep = i.value % kSubsteps;
    uint32_t operand[4];
    steps[kStepIndex].template decode<kFragment, kSubstep>(operand);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 rotated =
          mma_halves(hadamard, Codec::Codebook::values(operand[half]), Codec::Codebook::values(operand[half + 2]));
      uint32_t* pairs = strip[kStepIndex * kSubsteps + kSubstep] + 4 * kFragment + 2 * half;
      pairs[0] = rotated.x, pairs[1] = rotated.y;
    }
  });
}

// Row 8 * i + group of `rows` gets the strip's position 4 * group + i.
__device__ __forceinline__ void rotate_outputs(const Strip& strip, const uint32_t (&hadamard)[4], uint8_t* rows,
                                               int lane) {
  unrolled<2 * kBlockSteps>([&](auto i) LAGUNA_INLINED {
    constexpr int kStepIndex = i.value / 2, kEight = i.value % 2;
    uint32_t pairs[2][2 * kSubsteps];  // [fragment][half, substep]
#pragma unroll
    for (int j = 0; j < 2 * kSubsteps; ++j) {
      const int fragment = j / kSubsteps, substep = j % kSubsteps;
      const uint32_t* given = strip[kStepIndex * kSubsteps + substep] + 4 * fragment + kEight;
      const uint2 rotated = mma_halves(hadamard, given[0], given[2]);
      pairs[fragment][substep] = rotated.x, pairs[fragment][kSubsteps + substep] = rotated.y;
    }
    butterflies(pairs);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t* eight = pairs[j / 2] + j % 2 * kSubsteps;
      store(rows + (8 * j + lane / 4) * kRowBytes + 2 * (kStepIndex * kStep + lane % 4 * 16 + kEight * 8),
            uint4{eight[0], eight[1], eight[2], eight[3]});
    }
  });
}

struct Vectors {
  float svh[kBlock];
  int targets[kBlock];
  Half suh[kBlock];
};

template <bool kIsBfloat16>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    expand_kernel(const __grid_constant__ Expansion expansion) {
  Vectors& vectors = *reinterpret_cast<Vectors*>(shared_memory() + kBlock * kRowBytes);
  const Linear& linear = expansion.linear;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int input_block = blockIdx.x, block = expansion.first_block + blockIdx.y;
  const int part_index = linear.part_with(&LinearPart::first_block, block);
  const LinearPart& part = linear.parts[part_index];
  if (warp == 0) {
    const Half* suh = linear.suh + (part_index * linear.input_blocks + input_block) * kBlock;
    copy_async(vectors.svh + 4 * lane, linear.svh + block * kBlock + 4 * lane);
    copy_async(vectors.targets + 4 * lane, linear.targets + block * kBlock + 4 * lane);
    if (lane < 16) copy_async(vectors.suh + 8 * lane, suh + 8 * lane);
  }
  commit_copies();
  // The thread blocks that start together would all wait for memory together, so each fetches a later one's weights.
  const int later = block + ceil_div(kResidentBlocks * expansion.multiprocessors, linear.input_blocks);
  if (later < part.first_block + part.blocks && 128 * threadIdx.x < kBlockSteps * part.step_bytes)
    prefetch_line(linear.weights_at(part, later, input_block) + 128 * threadIdx.x);

  uint32_t hadamard[4];
  hadamard_of_16(hadamard, lane);
  Strip strip;
  AllCodecs::with_codec(part.codec, [&](auto entry) LAGUNA_INLINED {
    using Codec = typename decltype(entry)::Codec;
    decode_strip<Codec>(strip, linear.weights_at(part, block, input_block) + warp * Codec::kStripBytes, hadamard, lane);
  });
  butterflies(strip);
  rotate_outputs(strip, hadamard, shared_memory() + warp * kStrip * kRowBytes, lane);
  await_copies<0>();
  __syncthreads();
  pdl_wait();
  pdl_release();

  // A thread ends with eight inputs of some outputs.
  const int first = threadIdx.x % 16 * 8, input = input_block * kBlock + first;
  const float4 suh[2] = {from_halves(load<uint2>(vectors.suh + first)) * kGain,
                         from_halves(load<uint2>(vectors.suh + first + 4)) * kGain};
#pragma unroll 1
  for (int row = threadIdx.x / 16; row < kStrip; row += kThreads / 16) {
    uint32_t pairs[kStrips][4];
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      const uint4 eight =
          load<uint4>(shared_memory() + (i * kStrip + row) * kRowBytes + threadIdx.x % 16 * kChunkBytes);
      pairs[i][0] = eight.x, pairs[i][1] = eight.y, pairs[i][2] = eight.z, pairs[i][3] = eight.w;
    }
    butterflies(pairs);
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      const int channel = i * kStrip + trellis_channel(row % 8 * 4 + row / 8);
      const int target = vectors.targets[channel] - expansion.first_target;
      const float4 low = from_halves({pairs[i][0], pairs[i][1]}) * suh[0] * vectors.svh[channel],
                   high = from_halves({pairs[i][2], pairs[i][3]}) * suh[1] * vectors.svh[channel];
      const uint4 eight{to_model(low.x, low.y, kIsBfloat16), to_model(low.z, low.w, kIsBfloat16),
                        to_model(high.x, high.y, kIsBfloat16), to_model(high.z, high.w, kIsBfloat16)};
      if (unsigned(target) < unsigned(expansion.targets))
        store(expansion.weights + (target * (linear.input_blocks * kBlock) + input), eight);
    }
  }
}

}  // namespace

void expand(const Expansion& expansion, cudaStream_t stream) {
  launch(expansion.is_bfloat16 ? expand_kernel<true> : expand_kernel<false>,
         {dim3(expansion.linear.input_blocks, expansion.blocks), kThreads, kBlock * kRowBytes + sizeof(Vectors)},
         stream, expansion);
}

}  // namespace laguna
