// EXL3 at any rate and codebook, from a strip in shared memory to MMA operands in registers.
//
// A codec is built from a strip's bytes, and `decode` then gives one operand of 16 outputs. Its
// registers 0 and 2 belong to output 4 * group + 2 * fragment, and 1 and 3 to the next one.
#pragma once

#include "numbers.cuh"

namespace laguna {

// Decoding is bound by two half-rate pipes: one for shifts, permutes and logic, and one for integer
// products. Multiplying by a number that the compiler cannot see moves a left shift to the second.
static __constant__ uint32_t powers_of_two[8] = {1, 2, 4, 8, 16, 32, 64, 128};

// A lane owns 64 consecutive positions of one tile's ring, which are kWords words: twice the rate.
// The strip is [word pair][lane], and then [lane] for an odd last word.
template <class Book, int kWords>
class TrellisCodec {
 public:
  using Codebook = Book;
  static constexpr bool kLinear = Codebook::kLinear, kHasAddends = true;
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

  // 16 inputs as fp16.
  template <int kFragment, int kSubstep>
  __device__ void decode(uint32_t (&operand)[4]) const {
    unrolled<4>([&](auto i) {
      constexpr int kPosition = 32 * kFragment + 8 * kSubstep + 4 * (i.value % 2) + 2 * (i.value / 2);
      operand[i.value] = Codebook::half_pair(addends<kPosition>(), addends<kPosition + 1>());
    });
  }

  // 8 inputs, with each weight left as its addends. Against repeated inputs the tensor core adds
  // them, which saves a quarter to a third of the instructions and takes twice the MMAs.
  template <int kFragment, int kHalfSubstep>
  __device__ void decode_addends(uint32_t (&operand)[4]) const {
    constexpr int kFirst = 32 * kFragment + 8 * (kHalfSubstep / 2) + 2 * (kHalfSubstep % 2);
    unrolled<4>([&](auto i) { operand[i.value] = addends<kFirst + 4 * (i.value % 2) + i.value / 2>(); });
  }

  // 32 inputs, rounded to int8.
  template <int kFragment, int kHalfStep>
  __device__ void decode_int8(uint32_t (&operand)[4]) const {
    unrolled<4>([&](auto i) {
      constexpr int kFirst = 32 * kFragment + 16 * kHalfStep + 4 * i.value;
      uint32_t words[4];
      unrolled<4>([&](auto j) { words[j.value] = addends<kFirst + j.value>(); });
      operand[i.value] = Codebook::int8_quad(words);
    });
  }

 private:
  template <int kPosition>
  __device__ uint32_t addends() const {
    return Codebook::addends(state<kPosition>());
  }

  // The 16 bits that end with the position's own. Words are read from their top bit down. A linear
  // codebook leaves the first pipe less to do, so half of its shifts stay there.
  template <int kPosition>
  __device__ uint32_t state() const {
    constexpr int kStart = 16 + (kPosition + 1) * kWords / 2, kWord = kStart / 32, kByte = kStart / 8,
                  kBit = kStart % 8;
    if constexpr (kBit == 0 && kByte % 4 < 3) {
      return two_bytes<kByte % 4>(words_[kWord]);
    } else if constexpr (!kLinear || kByte % 4 < 2) {
      const uint32_t window = kByte % 4 < 2 ? words_[kWord] : __byte_perm(after<kWord>(), words_[kWord], 0x5432);
      return two_bytes<kByte % 2>(kBit == 0 ? window : window * powers_of_two[kBit]);
    } else {
      return two_bytes<kByte % 2>(__funnelshift_l(after<kWord>(), words_[kWord], 16 + kBit));
    }
  }

  template <int kWord>
  __device__ uint32_t after() const {
    if constexpr (kWord < kWords) return words_[kWord + 1];
    else return 0;
  }

  template <int kFromTop>
  __device__ static uint32_t two_bytes(uint32_t word) {
    return kFromTop == 0 ? word >> 16 : kFromTop == 1 ? __byte_perm(word, 0, 0x4421) : word & 0xFFFF;
  }

  uint32_t words_[kWords + 1];
};

}  // namespace laguna
