// A frozen layer: quantizing and multiplying in one call that never enters Python, since on a few
// tokens the cost of a call exceeds that of the work.
#pragma once

#include "cpu/stable_abi.h"

namespace lowp {

// The kernel of lowp::_cpu_linear. It checks its own arguments.
void linear(stable::Value* stack, uint64_t arguments, uint64_t results);

}  // namespace lowp
