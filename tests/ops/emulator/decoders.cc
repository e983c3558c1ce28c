// Runs each of a codec's decoders over one packed block, and writes out the weights that they give.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include "codecs/dispatch.cuh"

namespace laguna {
namespace {

// `form` is 0 for fp16, 1 for addends and 2 for int8. `weights` is [inputs, 128], less the matrix's multiplier.
template <class Codec>
void decode_lane(const Codec& codec, int form, int quarter, float* weights, int first_output) {
  const auto put = [&](Format format, int position, int fragment, int odd, float value) {
    weights[staged_channel(format, position) * kBlock + trellis_channel(first_output + 2 * fragment + odd)] = value;
  };
  using Codebook = typename Codec::Codebook;
  unrolled<16 * 4>([&](auto i) {
    constexpr int fragment = i.value % 2, odd = i.value / 2 % 2, k = i.value / 4;  // k counts the lane's inputs
    const int half_position = k / 4 * 16 + k / 2 % 2 * 8 + 2 * quarter + k % 2;
    uint32_t operand[4];
    if (form == 0) {
      codec.template decode<fragment, k / 4>(operand);
      float value = half_value(operand[odd + k / 2 % 2 * 2] >> k % 2 * 16);
      if constexpr (Codec::kLinear) value = (value - Codebook::kHalfExcess) * Codebook::kHalfGain;
      put(Format::kHalf, half_position, fragment, odd, value);
    } else if (form == 1) {
      codec.template decode_addends<fragment, k / 2 / Codec::kWeights>(operand);
      const uint32_t word = operand[odd + k / Codec::kWeights % 2 * 2];
      float value = half_value(word) + half_value(word >> 16);
      if constexpr (Codec::kWeights == 2) {
        const float4 factors = Codebook::byte_factors(k % 2 == 0, k % 2);
        const auto byte = [&](int index) { return uint8_t(word >> 8 * index) - Codebook::kLimbExcess; };
        value = (factors.x * byte(0) + factors.y * byte(1) + factors.z * byte(2) + factors.w * byte(3)) *
                Codebook::kLimbGain;
      } else if constexpr (Codec::kLinear) {
        value = (__dp4a(word, 0x01010101u, 0u) - Codebook::kLimbExcess) * Codebook::kLimbGain;
      }
      put(Format::kHalf, half_position, fragment, odd, value);
    } else if constexpr (Codec::kLinear) {
      codec.template decode_int8<fragment, k / 8>(operand);
      put(Format::kInt8, k / 4 * 16 + 4 * quarter + k % 4, fragment, odd,
          int8_t(operand[odd + k / 4 % 2 * 2] >> k % 4 * 8) / kUnitsPerInt8);
    }
  });
}

void decode_block(int number, int form, tvm::ffi::TensorView packed, tvm::ffi::TensorView weights) {
  TailCodecs::with_codec(number, [&](auto entry) {
    using Codec = typename decltype(entry)::Codec;
    for (int strip = 0; strip < packed.numel() / Codec::kStripBytes; ++strip) {
      for (int lane = 0; lane < kWarp; ++lane) {
        const Codec codec(static_cast<const uint8_t*>(packed.data_ptr()) + strip * Codec::kStripBytes, lane);
        float* step = static_cast<float*>(weights.data_ptr()) + strip / kStrips * kStep * kBlock;
        decode_lane(codec, form, lane % 4, step, strip % kStrips * kStrip + lane / 4 * 4);
      }
    }
  });
}

}  // namespace
}  // namespace laguna

TVM_FFI_DLL_EXPORT_TYPED_FUNC(decode_block, laguna::decode_block);
