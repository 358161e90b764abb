// The Python module. Tensors cross as addresses, sizes and strides, so nothing links to torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/codec.h"
#include "cpu/linear.h"
#include "cpu/matmul.h"
#include "cpu/threads.h"
#include "cpu/tiers.h"

namespace py = pybind11;

template <>
struct py::detail::type_caster<lowp::Tensor> {
  PYBIND11_TYPE_CASTER(lowp::Tensor, const_name("tuple"));

  bool load(handle source, bool convert) {
    using Fields = std::tuple<uintptr_t, int64_t, int, int64_t, lowp::Sizes, lowp::Sizes>;
    make_caster<Fields> fields;
    if (!fields.load(source, convert)) return false;
    auto [storage, bytes, dtype, offset, sizes, strides] = cast_op<Fields>(std::move(fields));
    const int64_t element = lowp::size_of(lowp::DType(dtype));
    value = {reinterpret_cast<char*>(storage + offset * element), lowp::DType(dtype),
             std::move(sizes), std::move(strides)};

    // Sharding libraries free a parameter by resizing its storage, and keep its shape.
    int64_t last = offset;
    for (size_t i = 0; i < value.sizes.size(); ++i) last += (value.sizes[i] - 1) * value.strides[i];
    if (value.numel() > 0 && (last + 1) * element > bytes) {
      throw value_error("a tensor needs " + std::to_string((last + 1) * element) +
                        " bytes of storage, but its storage has been resized to " +
                        std::to_string(bytes));
    }
    return true;
  }
};

PYBIND11_MODULE(_cpu, module) {
  using namespace lowp;
  using Optional = std::optional<Tensor>;
  const py::call_guard<py::gil_scoped_release> without_gil;

  module.attr("FLOAT32") = int(DType::kFloat32);
  module.attr("BFLOAT16") = int(DType::kBFloat16);
  module.attr("FLOAT16") = int(DType::kFloat16);
  module.attr("CODES") = int(DType::kCodes);

  module.def("supported_tiers", supported_tiers);
  module.def("current_tier", current_tier);
  module.def("set_tier", set_tier);
  module.def("set_thread_pool", [](uintptr_t parallel_for, uintptr_t get_num_threads) {
    set_thread_pool({reinterpret_cast<decltype(ThreadPool::parallel_for)>(parallel_for),
                     reinterpret_cast<decltype(ThreadPool::get_num_threads)>(get_num_threads)});
  });

  module.def("amax", amax, without_gil);
  module.def("quantize", quantize, without_gil);
  module.def("encode", encode, without_gil);
  module.def("dequantize", dequantize, without_gil);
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
  module.def(
      "linear",
      [](Tensor x, int activations, float target, Optional input_scale, Tensor codes, Tensor scale,
         Optional bias, Tensor out) {
        linear(std::move(x), Activations(activations), target, std::move(input_scale),
               std::move(codes), std::move(scale), std::move(bias), std::move(out));
      },
      without_gil);
}
