// The Python module.
#include "common/tensor_caster.h"
#include "cpu/adamw.h"
#include "cpu/arguments.h"
#include "cpu/cast.h"
#include "cpu/codec.h"
#include "cpu/linear.h"
#include "cpu/matmul.h"
#include "cpu/native_ops.h"
#include "cpu/tiers.h"

namespace py = pybind11;

PYBIND11_MODULE(_cpu, module) {
  using namespace lowp;
  using Optional = std::optional<Tensor>;
  const py::call_guard<py::gil_scoped_release> without_gil;

  module.def("supported_tiers", supported_tiers);
  module.def("current_tier", current_tier);
  module.def("has_vnni", has_vnni);
  module.def("set_tier", set_tier);
  module.def("connect", [](py::handle torch, const py::function& address_of) {
    learn_tensors(torch);
    stable::connect([&](const char* name) { return address_of(name).cast<uintptr_t>(); });
    stable::implement("_cpu_frozen", frozen_linear);
    stable::implement("_cpu_tensorwise", tensorwise_linear);
  });
  module.def("native_op", native_op);

  module.def("amax", amax, without_gil);
  module.def("quantize", quantize, py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg(),
             py::arg("seed") = py::none(), without_gil);
  module.def("encode", encode, py::arg(), py::arg(), py::arg(), py::arg(), py::arg(),
             py::arg("seed") = py::none(), without_gil);
  module.def("dequantize", dequantize, without_gil);
  module.def("adamw_step", adamw_step, without_gil);
  module.def(
      "cast",
      [](const Tensor& x, int rule, float target, std::optional<int64_t> valid_rows,
         const Tensor& codes,
         const Tensor& scale) { cast(x, ScaleRule(rule), target, valid_rows, codes, scale); },
      without_gil);
  module.def(
      "matmul",
      [](Tensor a, Tensor b, Optional a_scale, Optional b_scale, Optional bias, std::string layout,
         Tensor out, const std::optional<Sizes>& group_ends) {
        const MatmulArgs args = {std::move(a),       std::move(b),    std::move(a_scale),
                                 std::move(b_scale), std::move(bias), std::move(layout),
                                 std::move(out)};
        group_ends ? grouped_matmul(args, *group_ends) : matmul(args);
      },
      without_gil);
}
