#include "cpu/native_ops.h"

#include <map>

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

class NativeOp {
 public:
  NativeOp(Kernel kernel, py::object plan, size_t most_plans)
      : kernel_(kernel), plan_(std::move(plan)), most_plans_(most_plans) {}

  py::object operator()(const py::args& objects) {
    Arguments args;
    if (!args.read(PySequence_Fast_ITEMS(objects.ptr()), objects.size()) || !kernel_.suits(args)) {
      return py::none();
    }
    const py::tuple allocators = allocators_for(args.signature(), objects);
    py::tuple made(allocators.size());
    Results results;
    for (size_t i = 0; i < made.size(); ++i) {
      const py::object result = allocators[i]();
      made[i] = result;
      results.at(i) = read_tensor(result).value();
    }
    kernel_.run(args, results);
    return made.size() == 1 ? py::object(made[0]) : py::object(made);
  }

 private:
  py::tuple allocators_for(const std::string& signature, const py::args& objects) {
    if (const auto found = plans_.find(signature); found != plans_.end()) return found->second;
    const py::tuple allocators = plan_(*objects);
    if (plans_.size() >= most_plans_) plans_.clear();
    plans_.emplace(signature, allocators);
    return allocators;
  }

  Kernel kernel_;
  py::object plan_;
  size_t most_plans_;
  std::unordered_map<std::string, py::tuple> plans_;  // the GIL guards it
};

}  // namespace

py::object native_op(const std::string& name, py::object plan, size_t most_plans) {
  return py::cpp_function([op = NativeOp(kKernels.at(name), std::move(plan), most_plans)](
                              const py::args& args) mutable { return op(args); });
}

}  // namespace lowp
