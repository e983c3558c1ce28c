// What the kernels of one linear layer's call share, and their launchers.
#pragma once

#include "call.h"

namespace laguna {

// One stored matrix. The layer numbers the blocks of outputs, and the pairs of them, through all its parts.
struct LinearPart {
  const uint8_t* weights;  // [block][step]
  int codec, step_bytes;
  int first_block, blocks, first_pair;
  float multiplier;  // of the codec's decoded values
};

// Matrices that read the same inputs. sglang_laguna/ops/packed_parts.py describes the tensors.
struct Linear {
  static constexpr int kMaxParts = 8;

  LinearPart parts[kMaxParts];
  int part_count, blocks, pairs, input_blocks;
  const Half* suh;
  const float *svh, *bias;  // the latter may be null
  const int* targets;

  LAGUNA_INLINE int part_with(int LinearPart::* first, int index) const {
    int part = 0;
    for (int i = 1; i < kMaxParts; ++i) part += i < part_count && parts[i].*first <= index;
    return part;
  }

  LAGUNA_INLINE const uint8_t* weights_at(const LinearPart& part, int block, int input_block) const {
    return part.weights +
           (int64_t(block - part.first_block) * input_blocks + input_block) * (kBlockSteps * part.step_bytes);
  }
};

enum class OutputType { kFloat16, kBfloat16, kFloat32 };

struct Product {
  Linear linear;
  const Half* x;  // or bfloat16
  void* out;
  int rows;
  int first_input, inputs;  // x's columns feed these channels; both are multiples of 4
  int x_stride, out_stride;
  bool is_bfloat16;
  bool out_is_aligned;  // its rows, to four elements
  OutputType out_type;

  Card card;
  int splits;  // the depth is cut into so many shares, so that every multiprocessor has work
  int tile_rows;

  // Scratch. The first is for a few rows, and the others are for tiles.
  float* partials;       // [tile][block][row][split][128]
  uint8_t* tile_inputs;  // [tile][part][step][row], rotated
  float* input_sums;     // [row][part][input block]
  float* factors;        // [row][part]: turns a term into its share of the output
  Half* terms;           // [row][split][block][128]
  int* work_counter;
  float headroom;
  uint32_t* arrivals;  // [tile][block][warp], of this stream; zero between launches

  LAGUNA_INLINE int split_start(int split) const { return linear.input_blocks * split / splits; }
  LAGUNA_INLINE int most_split_blocks() const { return ceil_div(linear.input_blocks, splits); }
  LAGUNA_INLINE int tiles() const { return ceil_div(rows, tile_rows); }
  LAGUNA_INLINE int items() const { return tiles() * linear.pairs * splits; }
};

// The decoded weights of some columns of the result.
struct Expansion {
  Linear linear;
  Half* weights;  // [target][input]
  int first_block, blocks;
  int first_target, targets;
  int multiprocessors;
  bool is_bfloat16;
};

constexpr int kLinearTallRows = 128;  // of the portable tile, which then fits 100 KB at any rate

void multiply_few_rows(const Product& product, cudaStream_t stream);
void stage_inputs(const Product& product, cudaStream_t stream);
void add_terms(const Product& product, cudaStream_t stream);
void expand(const Expansion& expansion, cudaStream_t stream);

// Each is a source of its own, so that they compile side by side.
using ProductLauncher = void(const Product& product, const Gemm& gemm, cudaStream_t stream);
ProductLauncher linear_tiled_short, linear_tiled_tall, linear_hopper_short, linear_hopper_tall;

}  // namespace laguna
