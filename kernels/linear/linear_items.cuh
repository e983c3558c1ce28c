// A linear layer's work for the tiled kernels.
#pragma once

#include "gemm/items.cuh"
#include "linear/product.h"

namespace laguna {

// The tiles of one pair of blocks and one share of the depth have nearby numbers, so their weights meet in L2.
struct LinearItems {
  int items;

  __device__ int count(const Gemm&) const { return items; }

  __device__ __forceinline__ Item at(const Product& product, const Gemm& gemm, unsigned index) const {
    Item item{};
    if (index >= items) return item;
    const Linear& linear = product.linear;
    const unsigned tiles = product.tiles(), share = index / tiles;
    const int pair = share % unsigned(linear.pairs), split = share / unsigned(linear.pairs);
    const int part_index = linear.part_with(&LinearPart::first_pair, pair), first = product.split_start(split);
    const LinearPart& part = linear.parts[part_index];
    const int block = part.first_block + (pair - part.first_pair) * kItemBlocks;
    item.first = index % tiles * product.tile_rows, item.rows = min(product.tile_rows, product.rows - item.first);
    item.input_block = part_index * linear.input_blocks + first;
    item.weights = linear.weights_at(part, block, first);
    item.inputs =
        gemm.inputs + (int64_t(item.first) * gemm.input_blocks + item.input_block * item.rows) * kInputBlockBytes;
    item.results = product.terms + int64_t(item.first) * gemm.result_stride + (split * linear.blocks + block) * kBlock;
    item.blocks = min(kItemBlocks, part.first_block + part.blocks - block);
    item.steps = (product.split_start(split + 1) - first) * kBlockSteps;
    item.step_bytes = part.step_bytes, item.block_bytes = linear.input_blocks * kBlockSteps * part.step_bytes;
    item.codec = part.codec, item.result_step = 1;
    item.has_excess = LinearCodecs::has(part.codec);
    return item;
  }
};

__device__ __forceinline__ LinearItems items_of(const Product& product, const Gemm&) { return {product.items()}; }

}  // namespace laguna
