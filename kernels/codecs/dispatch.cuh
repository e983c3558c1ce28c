// The codecs of this build, and the step from a matrix's codec number to its type.
#pragma once

#include "codecs/fp4.cuh"
#include "codecs/trellis.cuh"

namespace laguna {

template <int kCodecNumber, class Type>
struct Numbered {
  static constexpr int kNumber = kCodecNumber;
  using Codec = Type;
};

template <class... Entries>
struct CodecList {
  static constexpr int kCount = sizeof...(Entries);
  static constexpr int kMaxStepBytes = [] {
    int most = 0;
    ((most = Entries::Codec::kStepBytes > most ? Entries::Codec::kStepBytes : most), ...);
    return most;
  }();
  static constexpr int kMinStepBytes = [] {
    int least = kMaxStepBytes;
    ((least = Entries::Codec::kStepBytes < least ? Entries::Codec::kStepBytes : least), ...);
    return least;
  }();
  static constexpr int kMostWeightsAWord = ((Entries::Codec::kWeights == 2) || ...) ? 2 : 1;

  // Calls `body` with the entry of that number. The last entry takes every number that is left.
  template <class Body>
  __device__ __forceinline__ static void with_codec(int number, Body body) {
    if constexpr (kCount > 0) choose<Entries...>(number, body);
  }

  __device__ __forceinline__ static int step_bytes(int number) {
    int bytes = 0;
    with_codec(number, [&](auto entry) { bytes = decltype(entry)::Codec::kStepBytes; });
    return bytes;
  }

  __device__ __forceinline__ static int weights_a_word(int number) {
    return ((Entries::Codec::kWeights == 2 && number == Entries::kNumber) || ...) ? 2 : 1;
  }

  __device__ __forceinline__ static bool has(int number) { return ((number == Entries::kNumber) || ...); }

 private:
  template <class First, class... Others, class Body>
  __device__ __forceinline__ static void choose(int number, Body body) {
    if constexpr (sizeof...(Others) > 0) {
      if (number != First::kNumber) return choose<Others...>(number, body);
    }
    body(First{});
  }
};

}  // namespace laguna

// ops/jit.py writes this for each build. It defines HotCodecs, TailCodecs, LinearCodecs and AllCodecs.
#include <built_codecs.cuh>
