#pragma once

#include "codecs/sum_of_halves.cuh"

namespace laguna::codebook_3inst {
using Codebook = SumOfHalves<89226354, 64248484>;
}
