// Lets a large card stand for a small one, to time the shapes that only small ones choose.
#pragma once

#include <algorithm>
#include <platform/device.cuh>

#include "call.h"

namespace laguna {

// `bytes`, or so many more that a multiprocessor holds only the thread blocks that one of `card` would.
inline int shared_request(const Card& card, int bytes, int most_resident) {
  if (!card.is_small()) return bytes;
  const int real = multiprocessor_shared_bytes();
  const int resident = std::clamp(card.shared_bytes / (bytes + kReservedBytes), 1, most_resident);
  return real > card.shared_bytes ? std::max(bytes, real / (resident + 1)) : bytes;
}

}  // namespace laguna
