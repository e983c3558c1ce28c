#pragma once

#include "codecs/sum_of_halves.cuh"

namespace laguna::codebook_mcg {
using Codebook = SumOfHalves<0xCBAC1FED, 0>;
}
