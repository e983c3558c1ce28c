// Both products for large batches, on any card from sm_80. A thread block takes one item; each
// of its warps decodes one strip, once for all of the tile's rows.
#include "items.cuh"

namespace laguna {
namespace {

constexpr int kThreads = kItemWarps * kWarp;

template <int kMaxRows>
constexpr int kRingStages = kMaxRows <= kShortRows ? 4 : 3;

template <int kMaxRows>
constexpr int kStageBytes = kMaxRows * kStepRowBytes + kItemBlocks * HotCodec::kStepBytes;

template <int kMaxBytes>
__device__ __forceinline__ void copy_together(uint8_t* target, const uint8_t* source, int bytes, int thread, int threads) {
#pragma unroll
  for (int first = 0; first < kMaxBytes; first += 16 * threads) {
    const int offset = first + 16 * thread;
    if (offset < bytes) copy_async(target + offset, source + offset);
  }
}

struct Operands {
  uint32_t fragments[2][4];

  template <class Codec>
  __device__ Operands(const Codec& codec, int substep) {
    codec.decode(fragments[0], 0, substep);
    codec.decode(fragments[1], 1, substep);
  }
};

template <int kGroups>
__device__ __forceinline__ void multiply_substep(StripSums<kGroups>& sums, const Operands& operands, const uint8_t* inputs,
                                                 int substep, int lane) {
#pragma unroll
  for (int group = 0; group < kGroups; group += 2) {
    uint32_t b[4];
    const int offset = staged_offset(0, lane / 16 * kGroupRows + lane % 8, 16 * substep + (lane & 8));
    load_matrices(b, inputs + group * kGroupRows * kStepRowBytes + offset);
#pragma unroll
    for (int i = 0; i < 4; ++i) mma(sums[i % 2][group + i / 2], operands.fragments[i % 2], b[i / 2 * 2], b[i / 2 * 2 + 1]);
  }
}

template <class Codec, int kRows, int kMaxRows>
__device__ __forceinline__ void run_item(const Product& product, const Item& item) {
  constexpr int kStages = kRingStages<kMaxRows>;
  constexpr int kBlockThreads = kThreads / kItemBlocks, kInputBytes = kRows * kStepRowBytes;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, block = threadIdx.x / kBlockThreads;
  const bool live = block < item.blocks;
  const uint8_t* weights = item.weights + block * item.steps * Codec::kStepBytes;
  const auto stage_of = [](int step) { return shared_memory() + unsigned(step) % kStages * kStageBytes<kMaxRows>; };
  const auto start_copy = [&](int step) {
    if (step < item.steps) {
      const int input_bytes = item.rows * kStepRowBytes;
      copy_together<kInputBytes>(stage_of(step), item.inputs + step * input_bytes, input_bytes, threadIdx.x, kThreads);
      copy_together<Codec::kStepBytes>(stage_of(step) + kInputBytes + block * Codec::kStepBytes,
                                       weights + step * Codec::kStepBytes, live ? Codec::kStepBytes : 0,
                                       threadIdx.x % kBlockThreads, kBlockThreads);
    }
    commit_copies();
  };
  const auto strip_of = [&](int step) { return Codec(stage_of(step) + kInputBytes + warp * Codec::kStripBytes, lane); };

#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) start_copy(step);
  await_copies<kStages - 2>();
  __syncthreads();

  // Decoding runs one substep ahead, so that the MMAs go on across the barrier. Past the last step,
  // and in the warps of an absent block, it reads stale bytes whose results are never stored.
  StripSums<kRows / kGroupRows> sums = {};
  Codec codec = strip_of(0);
  Operands operands(codec, 0);
#pragma unroll 1
  for (int step = 0; step < item.steps; ++step) {
#pragma unroll
    for (int substep = 0; substep < kSubsteps; ++substep) {
      if (substep == kSubsteps - 1) {
        await_copies<kStages - 3>();
        __syncthreads();
        codec = strip_of(step + 1);
        start_copy(step + kStages - 1);
      }
      const Operands next(codec, (substep + 1) % kSubsteps);
      multiply_substep(sums, operands, stage_of(step), substep, lane);
      operands = next;
    }
  }
  if (live) store_results(sums, product, item, warp, lane);
}

template <int kMaxRows, int... kHeights>
__global__ void __launch_bounds__(kThreads, kMaxRows <= kShortRows ? 2 : 1)
    tiled_kernel(const __grid_constant__ Plan plan, const __grid_constant__ Product product) {
  release_successor();
  const Item item = ItemList(plan, product).at(product, blockIdx.x);
  await_predecessor();
  if (item.rows == 0) return;
  with_height<kHeights..., kMaxRows>(item.rows, [&](auto height) {
    if (item.hot) run_item<HotCodec, height.value, kMaxRows>(product, item);
    else run_item<TailCodec, height.value, kMaxRows>(product, item);
  });
}

template <int kMaxRows, int... kHeights>
void launch_tiled(const Call& call, const Product& product, cudaStream_t stream) {
  constexpr int kRingBytes = kRingStages<kMaxRows> * kStageBytes<kMaxRows>;
  static_assert(kRingBytes <= 99 * 1024, "consumer cards have 99 KB of shared memory");
  const int positions = product.last_mark - product.first_mark > 1 ? call.routes : call.chunk_capacity();
  const int tiles = call.most_tiles(positions);
  const int items = tiles * max(items_per_tile(product.hot), items_per_tile(product.tail));
  const Grid grid{dim3(items), kThreads, kRingBytes};
  launch(tiled_kernel<kMaxRows, kHeights...>, grid, stream, call.plan, product);
}

}  // namespace

void tiled_product(const Call& call, const Product& product, cudaStream_t stream) {
  if (call.tile_rows <= kShortRows) launch_tiled<kShortRows, 16, 32, 48>(call, product, stream);
  else launch_tiled<kTallRows, 48, 64, 80, 96, 112, 128, 144, 160, 176>(call, product, stream);
}

}  // namespace laguna
