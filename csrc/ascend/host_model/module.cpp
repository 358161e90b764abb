// The NPU's binding, with the model's own controls beside it.
#include <pybind11/stl.h>

#include "ascend/host/binding.h"
#include "ascend/host_model/machine.h"

PYBIND11_MODULE(_ascend_model, module) {
  using lowp::model::device;
  lowp::ascend::define_kernels(module);
  module.def("set_global_memory", lowp::model::set_global_memory);
  module.def("set_cores", [](int64_t vector, int64_t cube) {
    device().vector_cores = vector;
    device().cube_cores = cube;
  });
  module.def("set_statuses", [](int query, int launch) {
    device().query_status = query;
    device().launch_status = launch;
  });
}
