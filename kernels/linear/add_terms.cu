// After the tiles: adds the shares of the depth, in one order, and undoes the rotation, whose first MMA does the adding.
// A warp takes one block of some rows.
#include <algorithm>

#include "linear/edges.cuh"
#include "rotation.cuh"

namespace laguna {
namespace {

constexpr int kWarps = 4, kResidentBlocks = 8;

// kRows at a time, with up to kSplits terms of each in flight. Zeros stand for missing terms, which changes no bit.
// Rows past the last repeat it, in place of a branch.
template <int kRows, int kSplits, class Write>
__device__ __forceinline__ void add_rows(const Product& product, int part, const Rotation<true>& rotate, Write write) {
  const Linear& linear = product.linear;
  const int splits = product.splits, last = product.rows - 1;
  const uint32_t stride = linear.blocks * kWarp, column = settled(blockIdx.x * kWarp + threadIdx.x % kWarp);
  const uint2* terms = reinterpret_cast<const uint2*>(product.terms);
  const float gain = linear.parts[part].multiplier * product.headroom * kRotationPairGain;
#pragma unroll 1
  for (int first_row = (blockIdx.y * kWarps + threadIdx.x / kWarp) * kRows; first_row <= last;
       first_row += gridDim.y * kWarps * kRows) {
    float sums[kRows][4] = {}, factors[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) factors[i] = product.factors[min(first_row + i, last) * linear.part_count + part];
    // Only one row at a time may have more terms than are loaded at once.
#pragma unroll 1
    for (int first = 0; first < (kRows == 1 ? splits : 1); first += kSplits) {
      uint2 loaded[kRows][kSplits] = {};
#pragma unroll
      for (int i = 0; i < kRows * kSplits; ++i) {
        const uint32_t term = min(first_row + i / kSplits, last) * splits + first + i % kSplits;
        if (i % kSplits == 0 || first + i % kSplits < splits)
          loaded[i / kSplits][i % kSplits] = terms[term * stride + column];
      }
#pragma unroll
      for (int i = 0; i < kRows * kSplits; ++i) rotate.add(sums[i % kRows], loaded[i % kRows][i / kRows]);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) write(min(first_row + i, last), rotate.finish(sums[i]) * (gain * factors[i]));
  }
}

template <int kRows, int kSplits>
__global__ void __launch_bounds__(kWarps* kWarp, kResidentBlocks)
    add_terms_kernel(const __grid_constant__ Product product) {
  const int lane = threadIdx.x % kWarp, part = product.linear.part_with(&LinearPart::first_block, blockIdx.x);
  const OutputBlock output(product.linear, blockIdx.x, lane);
  const auto rotate = Rotation<true>(lane).settle();
  pdl_wait();
  pdl_release();
  // Instructions bound this kernel, so the usual cases have loops without a choice in them.
  const bool whole = __ballot_sync(kAllLanes, !output.is_whole(product)) == 0;
  if (whole && product.out_type == OutputType::kBfloat16)
    add_rows<kRows, kSplits>(product, part, rotate,
                             [&](int row, float4 v) { output.write_whole<true>(product, row, v); });
  else if (whole && product.out_type == OutputType::kFloat16)
    add_rows<kRows, kSplits>(product, part, rotate,
                             [&](int row, float4 v) { output.write_whole<false>(product, row, v); });
  else add_rows<1, 4>(product, part, rotate, [&](int row, float4 v) { output.write(product, row, v); });
}

// All thread blocks run at once, where the layer is not too wide for that.
template <int kRows, int kSplits>
void launch_with(const Product& product, cudaStream_t stream) {
  const int room = std::max(1, kResidentBlocks * product.card.multiprocessors / product.linear.blocks);
  const int turns = ceil_div(product.rows, kWarps * kRows), shares = ceil_div(turns, ceil_div(turns, room));
  launch(add_terms_kernel<kRows, kSplits>, {dim3(product.linear.blocks, shares), kWarps * kWarp}, stream, product);
}

}  // namespace

void add_terms(const Product& product, cudaStream_t stream) {
  if (product.splits == 1) launch_with<4, 1>(product, stream);
  else if (product.splits <= 3) launch_with<3, 3>(product, stream);
  else if (product.splits <= 6) launch_with<2, 6>(product, stream);
  else launch_with<1, 12>(product, stream);
}

}  // namespace laguna
