// Vectors of saturating byte costs, in three forms that give the same results bit for bit.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

// The cost of a path that is out of the running. It never falls again.
constexpr uint8_t kDead = 255;
// A cost table has an entry for each 7-bit code. All are dead, but for some inside a span whose
// first and last entries are dead too.
constexpr int kCodes = 128, kSpan = 48;
// A short table has any costs, for codes below this.
constexpr int kFewCodes = 32;

#if defined(__AVX512VBMI__)

struct Lanes {
  static constexpr int kCount = 64;
  __m512i bytes;

  static Lanes all(uint8_t value) { return {_mm512_set1_epi8(value)}; }
  static Lanes load(const uint8_t* from) { return {_mm512_loadu_si512(from)}; }
  void store(uint8_t* to) const { _mm512_storeu_si512(to, bytes); }
  Lanes plus(Lanes other) const { return {_mm512_adds_epu8(bytes, other.bytes)}; }
  Lanes least(Lanes other) const { return {_mm512_min_epu8(bytes, other.bytes)}; }
  Lanes lowered(Lanes by) const {
    const __mmask64 live = _mm512_cmpneq_epu8_mask(bytes, all(kDead).bytes);
    return {_mm512_mask_sub_epi8(bytes, live, bytes, by.bytes)};
  }
  static void interleave(Lanes a, Lanes b, Lanes* out) {
    static constexpr auto kOrder = [] {
      std::array<uint8_t, 2 * kCount> order{};
      for (int i = 0; i < 2 * kCount; ++i) order[i] = i / 2 + i % 2 * kCount;
      return order;
    }();
    for (int half = 0; half < 2; ++half)
      out[half] = {_mm512_permutex2var_epi8(a.bytes, load(&kOrder[half * kCount]).bytes, b.bytes)};
  }
};

struct CostTable {
  Lanes low, high;

  CostTable(const uint8_t* costs, int) : low(Lanes::load(costs)), high(Lanes::load(costs + 64)) {}
  Lanes operator[](Lanes codes) const { return {_mm512_permutex2var_epi8(low.bytes, codes.bytes, high.bytes)}; }
};

struct ShortCostTable {
  Lanes costs;

  explicit ShortCostTable(const uint8_t* costs) : costs(Lanes::load(costs)) {}
  Lanes operator[](Lanes codes) const { return {_mm512_permutexvar_epi8(codes.bytes, costs.bytes)}; }
};

#elif defined(__AVX2__)

struct Lanes {
  static constexpr int kCount = 32;
  __m256i bytes;

  static Lanes all(uint8_t value) { return {_mm256_set1_epi8(value)}; }
  static Lanes load(const uint8_t* from) { return {_mm256_loadu_si256((const __m256i*)from)}; }
  void store(uint8_t* to) const { _mm256_storeu_si256((__m256i*)to, bytes); }
  Lanes plus(Lanes other) const { return {_mm256_adds_epu8(bytes, other.bytes)}; }
  Lanes least(Lanes other) const { return {_mm256_min_epu8(bytes, other.bytes)}; }
  Lanes lowered(Lanes by) const {
    return {_mm256_sub_epi8(bytes, by.bytes) | _mm256_cmpeq_epi8(bytes, all(kDead).bytes)};
  }
  static void interleave(Lanes a, Lanes b, Lanes* out) {
    const __m256i low = _mm256_unpacklo_epi8(a.bytes, b.bytes);
    const __m256i high = _mm256_unpackhi_epi8(a.bytes, b.bytes);
    out[0] = {_mm256_permute2x128_si256(low, high, 0x20)};
    out[1] = {_mm256_permute2x128_si256(low, high, 0x31)};
  }
};

// A byte shuffle looks up 16 entries, and gives zero for a negative index. So each third of the
// span is stored as its difference from the third before, and the lookups that reach it add up.
struct CostTable {
  __m256i start, thirds[3];

  CostTable(const uint8_t* costs, int first) : start(_mm256_set1_epi8(first)) {
    __m256i before = _mm256_setzero_si256();
    for (int i = 0; i < 3; ++i) {
      const __m128i third = _mm_loadu_si128((const __m128i*)(costs + first + 16 * i));
      thirds[i] = before ^ _mm256_broadcastsi128_si256(third);
      before ^= thirds[i];
    }
  }
  Lanes operator[](Lanes codes) const {
    // A code below the span wraps round, and so lands on its last entry too.
    __m256i index = _mm256_min_epu8(_mm256_sub_epi8(codes.bytes, start), Lanes::all(kSpan - 1).bytes);
    __m256i costs = _mm256_shuffle_epi8(thirds[0], index);
    for (int i = 1; i < 3; ++i) {
      index = _mm256_sub_epi8(index, Lanes::all(16).bytes);
      costs ^= _mm256_shuffle_epi8(thirds[i], index);
    }
    return {costs};
  }
};

struct ShortCostTable {
  __m256i low, difference;

  explicit ShortCostTable(const uint8_t* costs)
      : low(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)costs))),
        difference(low ^ _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)costs + 1))) {}
  Lanes operator[](Lanes codes) const {
    return {_mm256_shuffle_epi8(low, codes.bytes) ^
            _mm256_shuffle_epi8(difference, _mm256_sub_epi8(codes.bytes, Lanes::all(16).bytes))};
  }
};

#else

struct Lanes {
  static constexpr int kCount = 16;
  typedef uint8_t Bytes __attribute__((vector_size(kCount)));
  Bytes bytes;

  static Lanes all(uint8_t value) { return {Bytes{} + value}; }
  static Lanes load(const uint8_t* from) {
    Lanes lanes;
    std::memcpy(&lanes, from, kCount);
    return lanes;
  }
  void store(uint8_t* to) const { std::memcpy(to, &bytes, kCount); }
  Lanes plus(Lanes other) const { return {bytes + other.least({~bytes}).bytes}; }
  Lanes least(Lanes other) const { return {bytes < other.bytes ? bytes : other.bytes}; }
  Lanes lowered(Lanes by) const { return {bytes == kDead ? bytes : bytes - by.bytes}; }
  static void interleave(Lanes a, Lanes b, Lanes* out) {
    uint8_t mixed[2 * kCount];
    for (int i = 0; i < kCount; ++i) mixed[2 * i] = a.bytes[i], mixed[2 * i + 1] = b.bytes[i];
    out[0] = load(mixed), out[1] = load(mixed + kCount);
  }
};

struct CostTable {
  uint8_t costs[kCodes];

  explicit CostTable(const uint8_t* given, int = 0) { std::memcpy(costs, given, kCodes); }
  Lanes operator[](Lanes codes) const {
    uint64_t words[2], found[2] = {};
    std::memcpy(words, &codes, sizeof words);
    for (int shift = 0; shift < 64; shift += 8)
      for (int i = 0; i < 2; ++i) found[i] |= uint64_t(costs[uint8_t(words[i] >> shift)]) << shift;
    return Lanes::load((const uint8_t*)found);
  }
};
using ShortCostTable = CostTable;

#endif
