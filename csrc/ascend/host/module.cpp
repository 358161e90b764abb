#include "ascend/host/binding.h"

PYBIND11_MODULE(_ascend, module) { lowp::ascend::define_kernels(module); }
