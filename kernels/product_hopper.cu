// Both products for large batches on Hopper.
//
// One producer thread draws items from a counter and fills a ring with bulk copies. Two consumer
// warpgroups take one block of the item each, and decode the next weights into registers while the
// tensor cores multiply the last ones by up to 192 rows.
#include <platform/hopper.cuh>

#include "items.cuh"

namespace laguna {
namespace {

constexpr int kWarpgroup = kStrips * kWarp;
constexpr int kThreads = (kItemBlocks + 1) * kWarpgroup;
constexpr int kStages = 6;
constexpr int kSwizzleAlignment = 1024;

template <int kMaxRows>
struct Ring {
  struct Stage {
    uint8_t inputs[kMaxRows * kStepRowBytes];
    uint8_t weights[kItemBlocks][HotCodec::kStepBytes];
  } stages[kStages];
  Barrier filled[kStages], emptied[kStages];
  Item items[kStages];  // an item travels with its first step

  static_assert(sizeof(Stage) % kSwizzleAlignment == 0, "every stage must start a swizzle pattern");
};

struct Cursor {
  int stage = 0, parity = 0;

  __device__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

template <int kMaxRows>
__device__ __forceinline__ void produce(Ring<kMaxRows>& ring, const Plan& plan, const Product& product) {
  const ItemList items(plan, product);
  // If the last wave would leave half of the thread blocks idle, its items go out a block at a time.
  const int count = items.tail_count(product) + items.hot_count(product), last_wave = count % gridDim.x;
  const int first_halved = 2 * last_wave <= gridDim.x ? count - last_wave : count;
  Cursor cursor;
  for (int index = blockIdx.x;; index = gridDim.x + atomicAdd(product.ticket, 1)) {
    const int half = index - first_halved;
    Item item = items.at(product, half < 0 ? index : first_halved + half / 2);
    await_predecessor();
    if (half >= 0 && item.rows > 0) {
      if (half % 2 >= item.blocks) continue;
      item.weights += half % 2 * item.steps * item.step_bytes();
      item.results += half % 2 * kBlock;
      item.blocks = 1;
    }
    ring.emptied[cursor.stage].await(cursor.parity ^ 1);
    ring.items[cursor.stage] = item;
    if (item.rows == 0) return ring.filled[cursor.stage].arrive();
    const int input_bytes = item.rows * kStepRowBytes, step_bytes = item.step_bytes();
    const uint8_t *inputs = item.inputs, *weights = item.weights;
#pragma unroll 1
    for (int step = 0; step < item.steps; ++step, cursor.advance(), inputs += input_bytes, weights += step_bytes) {
      auto& stage = ring.stages[cursor.stage];
      Barrier& filled = ring.filled[cursor.stage];
      ring.emptied[cursor.stage].await(cursor.parity ^ 1);
      filled.arrive_expecting(input_bytes + item.blocks * step_bytes);
      copy_bulk(stage.inputs, inputs, input_bytes, filled);
      copy_bulk(stage.weights[0], weights, step_bytes, filled);
      if (item.blocks > 1) copy_bulk(stage.weights[1], weights + item.steps * step_bytes, step_bytes, filled);
    }
  }
}

template <int kGroups>
__device__ __forceinline__ void pin_sums(StripSums<kGroups>& sums) {
#pragma unroll
  for (int i = 0; i < 8 * kGroups; ++i) pin(sums[i / 4 / kGroups][i / 4 % kGroups][i % 4]);
}

template <class Codec, int kRows, int kMaxRows>
__device__ __forceinline__ void run_item(Ring<kMaxRows>& ring, Cursor& cursor, const Product& product, const Item& item,
                                         int warp, int lane) {
  StripSums<kRows / kGroupRows> sums = {};
  pin_sums(sums);
  const auto strip_at = [&](int stage) {
    return Codec(ring.stages[stage].weights[warp / kStrips] + warp % kStrips * Codec::kStripBytes, lane);
  };
  Codec codec = strip_at(cursor.stage);
  uint32_t operand[4];
  codec.decode(operand, 0, 0);
  const bool leads = warp < kStrips;
#pragma unroll 1
  for (int left = item.steps; left > 0; --left) {
    const int stage = cursor.stage;
    const uint64_t rows = describe_rows(ring.stages[stage].inputs);
    constexpr int kOperands = 2 * kSubsteps;
#pragma unroll
    for (int i = 0; i < kOperands; ++i) {
#pragma unroll
      for (uint32_t& word : operand) pin(word);
      begin_mmas();
      warpgroup_mma(sums[i % 2], operand, rows + i / 2 * 2);
      commit_mmas();
      if (i == kOperands - 1) {
        // The last step decodes its own first operand again, in place of a branch.
        if (left > 1) cursor.advance();
        ring.filled[cursor.stage].await(cursor.parity);
        codec = strip_at(cursor.stage);
      }
      await_mmas<1>();
      codec.decode(operand, (i + 1) % 2, (i + 1) % kOperands / 2);
    }
    // Never true. It keeps ptxas from putting that decoding off until after the wait.
    if (product.headroom < 0) store(ring.stages, uint4{operand[0], operand[1], operand[2], operand[3]});
    // With an MMA in flight across the loop's edge, ptxas reserves its operand for the whole
    // kernel, runs out of registers, and serialises every MMA.
    await_mmas<0>();
    if (lane == 0 && (left > 1 || !leads)) ring.emptied[stage].arrive();
  }
  pin_sums(sums);
  // The warpgroups store in turn, so that one of them can always feed the tensor cores. The first
  // holds on to the last stage until it has stored, and the second waits for that.
  if (!leads) ring.emptied[cursor.stage].await(cursor.parity);
  // Otherwise every row's offset is computed ahead of the item loop, in registers that the MMAs need.
  uint32_t thread = threadIdx.x;
  pin(thread);
  store_results(sums, product, item, warp, thread % kWarp);
  if (lane == 0 && leads) ring.emptied[cursor.stage].arrive();
  cursor.advance();
}

template <int kMaxRows>
__device__ __forceinline__ void skip_item(Ring<kMaxRows>& ring, Cursor& cursor, int steps, int lane) {
  for (int step = 0; step < steps; ++step, cursor.advance()) {
    ring.filled[cursor.stage].await(cursor.parity);
    __syncwarp();
    if (lane == 0) ring.emptied[cursor.stage].arrive();
  }
}

// Short tiles are bound by decoding, which needs more warps; tall ones need the registers.
template <int kMaxRows>
constexpr int kResidentBlocks = kMaxRows <= kShortRows ? 2 : 1;

template <int kMaxRows, int... kHeights>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<kMaxRows>)
    hopper_kernel(const __grid_constant__ Plan plan, const __grid_constant__ Product product) {
  release_successor();
  auto& ring = *reinterpret_cast<Ring<kMaxRows>*>(shared_memory() + -shared_address(shared_memory()) % kSwizzleAlignment);
  const int lane = threadIdx.x % kWarp, warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  if (threadIdx.x < kStages) {
    ring.filled[threadIdx.x].initialise(1);
    ring.emptied[threadIdx.x].initialise(kItemWarps);
  }
  __syncthreads();

  constexpr bool kShort = kResidentBlocks<kMaxRows> == 2;
  if (warp >= kItemWarps) {
    shrink_registers<kShort ? 32 : 40>();
    if (warp == kItemWarps && elect_one()) produce(ring, plan, product);
  } else {
    grow_registers<kShort ? 104 : 232>();
    for (Cursor cursor;;) {
      ring.filled[cursor.stage].await(cursor.parity);
      const Item item = ring.items[cursor.stage];
      if (item.rows == 0) break;
      if (warp / kStrips >= item.blocks) {
        skip_item(ring, cursor, item.steps, lane);
        continue;
      }
      with_height<kHeights..., kMaxRows>(item.rows, [&](auto height) {
        if (item.hot) run_item<HotCodec, height.value>(ring, cursor, product, item, warp, lane);
        else run_item<TailCodec, height.value>(ring, cursor, product, item, warp, lane);
      });
    }
  }
}

template <int kMaxRows, int... kHeights>
void launch_hopper(const Call& call, const Product& product, cudaStream_t stream) {
  const Grid grid{dim3(call.multiprocessors * kResidentBlocks<kMaxRows>), kThreads,
                  sizeof(Ring<kMaxRows>) + kSwizzleAlignment};
  launch(hopper_kernel<kMaxRows, kHeights...>, grid, stream, call.plan, product);
}

}  // namespace

void hopper_product(const Call& call, const Product& product, cudaStream_t stream) {
  if (call.tile_rows <= kShortRows) launch_hopper<kShortRows, 16, 24, 32, 40, 48, 56>(call, product, stream);
  else launch_hopper<kTallRows, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 152, 160, 168, 176>(call, product, stream);
}

}  // namespace laguna
