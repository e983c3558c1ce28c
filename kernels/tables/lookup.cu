// A warp decodes a ring. It fetches the ring's words once, since they may lie across PCIe.
#include "codecs/codebook_mul1.cuh"
#include "tables/lookup.h"

namespace laguna {
namespace {

constexpr int kWarps = 4, kStateBits = 16;

__device__ float value_of(Half bits) { return __half2float(bit_cast<__half>(bits)); }

__host__ __device__ int ring_words(const Lookup& lookup) { return 1 + lookup.ring_values * lookup.bits / 16; }

class Ring {
 public:
  __device__ Ring(const Lookup& lookup, const uint16_t* words)
      : words_(words + 1), count_(ring_words(lookup) - 1), bits_(lookup.bits), scale_(value_of(words[0])) {}

  __device__ float value(int position) const {
    using codebook_mul1::Codebook;
    const uint32_t word = state(position) * Codebook::kMultiplier;
    return value_of(Half(Codebook::values(Codebook::half_pair({word, word})))) * scale_;
  }

 private:
  __device__ uint32_t state(int position) const {
    const int earlier = (kStateBits - 1) / bits_;
    int first_bit = (position - earlier) * bits_;
    if (first_bit < 0) first_bit += 16 * count_;
    uint64_t window = 0;
    for (int i = 0, word = first_bit / 16; i < 3; ++i, word = word + 1 == count_ ? 0 : word + 1)
      window |= uint64_t(words_[word]) << 16 * i;
    uint32_t stream = window >> first_bit % 16, state = 0;
    for (int i = 0; i <= earlier; ++i, stream >>= bits_) state = state << bits_ | (stream & ((1 << bits_) - 1));
    return state % (1 << kStateBits);
  }

  const uint16_t* words_;
  int count_, bits_;
  float scale_;
};

__device__ void store_value(const Lookup& lookup, int64_t row, int channel, float value) {
  if (channel >= lookup.width) return;
  const int64_t at = row * lookup.width + channel;
  if (lookup.type == RowType::kFloat32) static_cast<float*>(lookup.out)[at] = value;
  else if (lookup.type == RowType::kFloat16) static_cast<__half*>(lookup.out)[at] = __float2half_rn(value);
  else static_cast<__nv_bfloat16*>(lookup.out)[at] = __float2bfloat16_rn(value);
}

__device__ void store_rotated(const Lookup& lookup, const Ring& ring, int64_t row, int first_channel) {
  constexpr int kOwn = kRotatedRing / 32;
  const int lane = threadIdx.x % 32;
  float values[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    values[i] = ring.value(32 * i + lane);
    for (int distance = 1; distance < 32; distance *= 2) {
      const float other = __shfl_xor_sync(kAllLanes, values[i], distance);
      values[i] = lane & distance ? other - values[i] : other + values[i];
    }
  }
#pragma unroll
  for (int distance = 1; distance < kOwn; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (i & distance) continue;
      const float low = values[i], high = values[i + distance];
      values[i] = low + high, values[i + distance] = low - high;
    }
  }
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int channel = first_channel + 32 * i + lane;
    store_value(lookup, row, channel, values[i] / 16 * value_of(lookup.signs[channel]));
  }
}

__device__ void store_biased(const Lookup& lookup, const Ring& ring, int64_t row) {
  const int lane = threadIdx.x % 32;
  int begun = 0;
  for (int head = lane + 1; head < lookup.heads; head += 32) begun += lookup.starts[head] <= lookup.ids[row];
  const Half* bias = lookup.bias + __reduce_add_sync(kAllLanes, begun) * lookup.width;
  for (int i = lane; i < lookup.width; i += 32) store_value(lookup, row, i, ring.value(i) + value_of(bias[i]));
}

__global__ __launch_bounds__(32 * kWarps) void lookup_kernel(const __grid_constant__ Lookup lookup) {
  pdl_wait();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, words = ring_words(lookup);
  const int64_t item = int64_t(blockIdx.x) * kWarps + warp, row = item / lookup.rings;
  if (row >= lookup.count) return;
  const int ring = item % lookup.rings, first_channel = ring * lookup.ring_values;
  const int64_t place = lookup.places ? lookup.places[row] : lookup.ids[row] - lookup.first_id;
  if (place < 0 || place >= lookup.rows) {
    for (int i = lane; i < lookup.ring_values; i += 32) store_value(lookup, row, first_channel + i, 0);
    return;
  }
  uint16_t* fetched = reinterpret_cast<uint16_t*>(shared_memory()) + warp * words;
  const uint16_t* stored = lookup.codes + (place * lookup.rings + ring) * words;
#pragma unroll 4
  for (int i = lane; i < words; i += 32) fetched[i] = stored[i];
  __syncwarp();
  if (lookup.signs) store_rotated(lookup, Ring(lookup, fetched), row, first_channel);
  else store_biased(lookup, Ring(lookup, fetched), row);
}

}  // namespace

void look_up(const Lookup& lookup, cudaStream_t stream) {
  const dim3 blocks((lookup.count * lookup.rings + kWarps - 1) / kWarps);
  launch(lookup_kernel, {blocks, 32 * kWarps, int(kWarps * ring_words(lookup) * sizeof(uint16_t))}, stream, lookup);
}

}  // namespace laguna
