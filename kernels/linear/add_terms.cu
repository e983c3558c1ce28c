// After the tiles: adds the shares of the depth, in one order, and undoes the rotation, whose first MMA does the adding.
// A warp takes one block of some rows.
#include <algorithm>

#include "linear/edges.cuh"
#include "rotation.cuh"

namespace laguna {
namespace {

constexpr int kWarps = 4, kResidentBlocks = 8;
constexpr int kLoadsAtOnce = 12;

template <int kRows>
__global__ void __launch_bounds__(kWarps* kWarp, kResidentBlocks)
    add_terms_kernel(const __grid_constant__ Product product) {
  constexpr int kSplitsAtOnce = kLoadsAtOnce / kRows;
  const Linear& linear = product.linear;
  const int lane = threadIdx.x % kWarp, block = blockIdx.x, splits = product.splits;
  const int part = linear.part_with(&LinearPart::first_block, block);
  const OutputBlock output(linear, block, lane);
  const Rotation<true> rotate(lane);
  const float gain = linear.parts[part].multiplier * product.headroom * kRotationPairGain;
  const uint2* terms = reinterpret_cast<const uint2*>(product.terms) + block * kWarp + lane;
  const uint32_t stride = linear.blocks * kWarp;
  pdl_wait();
  pdl_release();

#pragma unroll 1
  for (int first_row = (blockIdx.y * kWarps + threadIdx.x / kWarp) * kRows; first_row < product.rows;
       first_row += gridDim.y * kWarps * kRows) {
    const auto row_at = [&](int i) { return min(first_row + i, product.rows - 1); };
    float sums[kRows][4] = {}, factors[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) factors[i] = product.factors[row_at(i) * linear.part_count + part];
#pragma unroll 1
    for (int first = 0; first < splits; first += kSplitsAtOnce) {
      uint2 loaded[kLoadsAtOnce];
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i) {
        const int split = first + i / kRows;
        loaded[i] = split < splits ? terms[(row_at(i % kRows) * splits + split) * stride] : uint2{};
      }
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i) rotate.add(sums[i % kRows], loaded[i]);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float4 rotated = rotate.finish(sums[i]) * gain * factors[i];
      if (first_row + i < product.rows) output.write(product, first_row + i, rotated);
    }
  }
}

// All thread blocks run at once, where the layer is not too wide for that.
template <int kRows>
void launch_with(const Product& product, cudaStream_t stream) {
  const int room = std::max(1, kResidentBlocks * product.card.multiprocessors / product.linear.blocks);
  const dim3 blocks(product.linear.blocks, std::min(room, ceil_div(product.rows, kWarps * kRows)));
  launch(add_terms_kernel<kRows>, {blocks, kWarps * kWarp}, stream, product);
}

}  // namespace

void add_terms(const Product& product, cudaStream_t stream) {
  const int warps = kWarps * kResidentBlocks * product.card.multiprocessors;
  (product.rows * product.linear.blocks <= warps ? launch_with<1> : launch_with<2>)(product, stream);
}

}  // namespace laguna
