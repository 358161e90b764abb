#include "cpu/native_ops.h"

#include <map>
#include <unordered_map>

#include "cpu/arguments.h"
#include "cpu/codec.h"
#include "cpu/matmul.h"

namespace py = pybind11;

namespace lowp {
namespace {

using Results = std::array<Tensor, 2>;
using WithoutGil = py::gil_scoped_release;

// A scale of one element may come with any rank.
std::optional<Tensor> scale_of(const Tensor& data, std::optional<Tensor>& scale) {
  const size_t rank = data.sizes.size();
  if (scale && scale->sizes.size() != rank) scale->sizes = scale->strides = Sizes(rank, 1);
  return std::move(scale);
}

bool always(const Arguments&) { return true; }
bool has_contiguous_scale(const Arguments& args) {
  return !args.tensors[1] || args.tensors[1]->is_contiguous();
}

void run_amax(Arguments& args, Results& results) {
  const WithoutGil unlocked;
  amax(*args.tensors[0], std::nullopt, results[0]);
}

void run_quantize(Arguments& args, Results& results) {
  const float target = args.get(1, kDefaultTarget);
  const WithoutGil unlocked;
  quantize(*args.tensors[0], target, /*hybrid=*/false, std::nullopt, results[0], results[1]);
}

void run_encode(Arguments& args, Results& results) {
  const Tensor& x = *args.tensors[0];
  const WithoutGil unlocked;
  encode(x, scale_of(x, args.tensors[1]), /*hybrid=*/false, /*saturate=*/true, results[0]);
}

void run_dequantize(Arguments& args, Results& results) {
  const Tensor& codes = *args.tensors[0];
  const WithoutGil unlocked;
  dequantize(codes, scale_of(codes, args.tensors[1]), results[0]);
}

void run_matmul(Arguments& args, Results& results) {
  auto& [a, b, a_scale, b_scale, layout_, dtype_, bias] = args.tensors;
  a_scale = scale_of(*a, a_scale);
  b_scale = scale_of(*b, b_scale);
  std::string layout = args.get<std::string>(4, "NN");
  const WithoutGil unlocked;
  matmul({std::move(*a), std::move(*b), std::move(a_scale), std::move(b_scale), std::move(bias),
          std::move(layout), std::move(results[0])});
}

struct Kernel {
  bool (*suits)(const Arguments&);  // they have not been checked yet
  void (*run)(Arguments&, Results&);
};

const std::map<std::string, Kernel> kKernels = {
    {"amax", {always, run_amax}},
    {"quantize", {always, run_quantize}},
    {"encode", {has_contiguous_scale, run_encode}},
    {"dequantize", {has_contiguous_scale, run_dequantize}},
    {"matmul", {always, run_matmul}},
};

struct NativeOp {
  Kernel kernel;
  py::object plan;
  size_t most_plans;
  std::unordered_map<std::string, py::tuple> plans = {};  // the GIL guards it

  py::tuple allocators_for(const Arguments& args) {
    if (const auto found = plans.find(args.signature()); found != plans.end()) return found->second;
    const py::tuple allocators = args.pass_to(plan);
    if (plans.size() >= most_plans) plans.clear();
    plans.emplace(args.signature(), allocators);
    return allocators;
  }

  py::object operator()(PyObject* const* objects, size_t count) {
    Arguments args;
    if (!args.read(objects, count) || !kernel.suits(args)) return py::none();
    const py::tuple allocators = allocators_for(args);
    std::array<py::object, 2> made;
    Results results;
    for (size_t i = 0; i < allocators.size(); ++i) {
      made.at(i) = allocators[i]();
      results[i] = read_tensor(made[i]).value();
    }
    kernel.run(args, results);
    return made[1] ? py::make_tuple(made[0], made[1]) : made[0];
  }
};

// pybind11's own way to call a function would add a tenth to a small op.
PyObject* call_op(PyObject* capsule, PyObject* const* objects, Py_ssize_t count) try {
  auto& op = *static_cast<NativeOp*>(PyCapsule_GetPointer(capsule, nullptr));
  return op(objects, count).release().ptr();
} catch (py::error_already_set& error) {
  error.restore();
  return nullptr;
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
} catch (const std::exception& error) {
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

PyMethodDef method = {"native_op", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call_op)),
                      METH_FASTCALL, nullptr};

}  // namespace

py::object native_op(const std::string& name, py::object plan, size_t most_plans) {
  const py::capsule op(new NativeOp{kKernels.at(name), std::move(plan), most_plans},
                       [](void* each) { delete static_cast<NativeOp*>(each); });
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, op.ptr()));
}

}  // namespace lowp
