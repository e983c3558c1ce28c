// A trellis at any rate and codebook, from a strip in shared memory to MMA operands in registers.
//
// A codec is built from a strip's bytes, and `decode` then gives one operand of 16 outputs. Its
// registers 0 and 2 belong to output 4 * group + 2 * fragment, and 1 and 3 to the next one.
#pragma once

#include <numeric>

#include "numbers.cuh"

namespace laguna {

// Decoding is bound by two half-rate pipes: one for shifts, permutes and logic, and one for integer
// products. Multiplying by a number that the compiler cannot see moves a left shift to the second.
static __constant__ uint32_t powers_of_two[16] = {1,   2,   4,    8,    16,   32,   64,    128,
                                                  256, 512, 1024, 2048, 4096, 8192, 16384, 32768};

// The room that the rest of a decoder leaves in that second pipe. A dot product can cut out half a word.
enum class Spare { kNone, kSome, kMuch };

// A lane owns 64 consecutive positions of one tile's ring, which are kWords words: twice the rate.
// The strip is [word pair][lane], and then [lane] for an odd last word.
template <class Book, int kWords>
class TrellisCodec {
 public:
  using Codebook = Book;
  static constexpr bool kLinear = Codebook::kLinear, kHasAddends = true;
  static constexpr int kWeights = Codebook::kWeights, kAddendDepths = 2 * kSubsteps / kWeights;
  static constexpr int kStripBytes = kWords * kWarp * 4;
  static constexpr int kStepBytes = kStrips * kStripBytes;

  __device__ TrellisCodec(const uint8_t* strip, int lane) {
    const uint8_t* last = strip + (kWords - 1) / 2 * kWarp * 8;
    // The first states reach back into the previous quarter of the ring, four lanes away.
    const int previous = (lane & 16) | ((lane - 4) & 15);
    words_[0] = load<uint32_t>(last + (kWords % 2 ? previous * 4 : previous * 8 + 4));
#pragma unroll
    for (int i = 0; i < kWords / 2; ++i) {
      const uint2 pair = load<uint2>(strip + (i * kWarp + lane) * 8);
      words_[2 * i + 1] = pair.x;
      words_[2 * i + 2] = pair.y;
    }
    if constexpr (kWords % 2) words_[kWords] = load<uint32_t>(last + lane * 4);
  }

  // 16 inputs as fp16. Sharing shifts between substeps saves instructions, and holds up to 14 registers.
  template <int kFragment, int kSubstep, bool kShares = true>
  __device__ void decode(uint32_t (&operand)[4]) const {
    unrolled<4>([&](auto i) {
      constexpr int kPosition = 32 * kFragment + 8 * kSubstep + 4 * (i.value % 2) + 2 * (i.value / 2);
      constexpr Spare kSpare = kLinear ? Spare::kNone : Spare::kMuch;
      uint32_t words[2 / kWeights];
      hash<kPosition, kSpare, kShares>(words);
      operand[i.value] = Codebook::half_pair(words);
    });
  }

  // 8 inputs, or 8 pairs, left as their addends. Against repeated inputs the tensor core adds
  // them, which saves a quarter to a third of the instructions and takes twice the MMAs.
  template <int kFragment, int kDepth>
  __device__ void decode_addends(uint32_t (&operand)[4]) const {
    constexpr int kFirst = 32 * kFragment + (kWeights == 2 ? 8 * kDepth : 8 * (kDepth / 2) + 2 * (kDepth % 2));
    constexpr Spare kSpare = kLinear ? Spare::kSome : Spare::kMuch;
    unrolled<4>([&](auto i) {
      operand[i.value] = addends<(kFirst + 4 * (i.value % 2)) / kWeights + i.value / 2, kSpare, true>();
    });
  }

  // 32 inputs, rounded to int8.
  template <int kFragment, int kHalfStep>
  __device__ void decode_int8(uint32_t (&operand)[4]) const {
    unrolled<4>([&](auto i) {
      constexpr int kFirst = 32 * kFragment + 16 * kHalfStep + 4 * i.value;
      uint32_t words[4 / kWeights];
      hash<kFirst, Spare::kNone, false>(words);
      operand[i.value] = Codebook::int8_quad(words);
    });
  }

 private:
  static constexpr int kHalfBits = kWords * kWeights;  // from one state to the next
  // States that start at the same bit of a byte lie kStride bytes and kPeriod states apart.
  static constexpr int kPeriod = 16 / std::gcd(kHalfBits, 16), kStride = kPeriod * kHalfBits / 16;

  // A state is the 16 bits that end with its last position's own. Words are read from their top bit down.
  __device__ static constexpr int start_of(int state) { return 16 + (state + 1) * kHalfBits / 2; }

  // Where the 32 bits start that a state is cut from. Close states share them, and so their shift.
  // The window is followed by the next if the state starts in its last byte.
  __device__ static constexpr int window_of(int state, bool shares) {
    const int start = start_of(state), turn = state / kPeriod;
    if (start % 8 == 0) return start / 32 * 32;
    if (kStride == 1) return start - turn % 4 * 8;
    if (kStride == 3 && shares && turn % 4 < 3) return start - turn % 4 * 24 % 32;
    return start;
  }

  template <int kPosition, Spare kSpare, bool kShares, int kCount>
  __device__ void hash(uint32_t (&words)[kCount]) const {
    unrolled<kCount>([&](auto i) { words[i.value] = addends<kPosition / kWeights + i.value, kSpare, kShares>(); });
  }

  template <int kState, Spare kSpare, bool kShares>
  __device__ uint32_t addends() const {
    constexpr int kStart = start_of(kState), kWindow = window_of(kState, kShares), kByte = (kStart - kWindow) / 8,
                  kTurn = kState / kPeriod % 4;
    constexpr uint32_t kMultiplier = Codebook::kMultiplier;
    if constexpr (kByte == 3) {
      // A permute of two words has no zeros to fill in. It repeats the state, and the multiplier undoes that.
      constexpr uint32_t kOverRepeat = 0xFFFF0001;  // times 0x10001 is 1
      return Codebook::addends(__byte_perm(bits<kWindow + 32>(), bits<kWindow>(), 0x4343) *
                               (kMultiplier * kOverRepeat));
    } else if constexpr (kByte == 1) {
      return Codebook::addends(__byte_perm(bits<kWindow>(), 0, 0x4421) * kMultiplier);
    } else {
      constexpr bool kAlone = kStride > 3 || (kStride == 3 && (!kShares || kTurn == 3));
      constexpr int kBit = kWindow % 32;
      uint32_t window = bits<kWindow>();
      // A pair's two dot products fill the second pipe.
      constexpr bool kMayMultiply = kWeights == 1 || kSpare != Spare::kNone;
      if constexpr (kMayMultiply && kAlone && kBit > 0 && kBit < 16)
        window = words_[kWindow / 32] * powers_of_two[kBit];
      constexpr bool kByProduct = kSpare == Spare::kMuch || (kSpare == Spare::kSome && kStride == 3 && kTurn == 0);
      if constexpr (kByProduct) return Codebook::addends(__dp2a_lo(window, kByte == 0 ? 0x100u : 1u, 0u) * kMultiplier);
      else return Codebook::addends((kByte == 0 ? window >> 16 : window & 0xFFFF) * kMultiplier);
    }
  }

  template <int kStart>
  __device__ uint32_t bits() const {
    constexpr int kWord = kStart / 32, kBit = kStart % 32;
    if constexpr (kBit == 0) return words_[kWord];
    else if constexpr (kWord == kWords) return words_[kWord] << kBit;
    else return __funnelshift_l(words_[kWord + 1], words_[kWord], kBit);
  }

  uint32_t words_[kWords + 1];
};

}  // namespace laguna
