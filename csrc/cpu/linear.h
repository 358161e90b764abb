// A layer's quantizing and multiplying in one call that never enters Python, since on a few tokens
// the cost of a call exceeds that of the work. These kernels check their own arguments.
#pragma once

#include "cpu/stable_abi.h"

namespace lowp {

// Their schemas are in frozen_linear.py and tensorwise_linear.py, in lowp_ops/_ops.
void frozen_linear(stable::Value* stack, uint64_t arguments, uint64_t results);
void tensorwise_linear(stable::Value* stack, uint64_t arguments, uint64_t results);

}  // namespace lowp
