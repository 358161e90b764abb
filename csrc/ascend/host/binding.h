#pragma once

#include <pybind11/pybind11.h>

namespace lowp::ascend {

// Adds the kernels to the NPU's module or the host model's. _backends/_ascend.pyi describes them.
void define_kernels(pybind11::module_& module);

}  // namespace lowp::ascend
