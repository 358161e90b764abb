#include "cpu/linear.h"

#include <stdexcept>

#include "cpu/codec.h"
#include "cpu/matmul.h"

namespace lowp {
namespace {

using stable::Owned, stable::take_optional;

// How the input is quantized: not at all, or by its own scales, or by a given one.
enum Activations : uint64_t { kFloat, kRow, kTensor, kStatic };

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(std::string("a linear layer: ") + problem);
}

Tensor matrix(void* data, DType dtype, int64_t rows, int64_t columns) {
  return {static_cast<char*>(data), dtype, {rows, columns}, {columns, 1}};
}

bool is_scale_of(const Tensor& scale, const Tensor& codes) {
  const auto divides = [&](int dim) {
    const int64_t blocks = scale.sizes[dim], size = codes.sizes[dim];
    return blocks == size || blocks == 1 || (0 < blocks && blocks < size && size % blocks == 0);
  };
  return scale.dtype == DType::kFloat32 && scale.sizes.size() == 2 && divides(0) && divides(1);
}

void check_bias(const std::optional<Tensor>& bias, int64_t n) {
  require(!bias || (!is_coded(bias->dtype) && bias->sizes.size() == 1 && bias->sizes[0] == n),
          "bias must hold a float for each output feature");
}

DType result_type(std::optional<stable::Value> asked, const Tensor& x) {
  const DType dtype = asked ? stable::dtype_of(*asked) : x.dtype;
  require(!is_coded(dtype), "the result must have a float type");
  return dtype;
}

// Replaces a by codes, which live in the memory that it returns.
std::unique_ptr<float[]> round_input(MatmulArgs& args, uint64_t activations) {
  if (activations == kFloat) return nullptr;
  const int64_t m = args.a.sizes[0], k = args.a.sizes[1];
  std::unique_ptr<float[]> memory(new float[1 + m + ceil_div(m * k, sizeof(float))]);
  Tensor codes = matrix(memory.get() + 1 + m, DType::kCodes, m, k);
  if (activations == kStatic) {
    args.a_scale = matrix(args.a_scale->data, DType::kFloat32, 1, 1);
    encode(args.a, args.a_scale, /*hybrid=*/false, /*saturate=*/true, codes);
  } else {
    args.a_scale = matrix(memory.get(), DType::kFloat32, activations == kRow ? m : 1, 1);
    quantize(args.a, kDefaultTarget, /*hybrid=*/false, std::nullopt, codes, *args.a_scale);
  }
  args.a = std::move(codes);
  return memory;
}

}  // namespace

void frozen_linear(stable::Value* stack, uint64_t, uint64_t) {
  Owned x(stack[0]);
  const Owned codes(stack[1]), scale(stack[2]);
  const Owned input_scale(take_optional(stack[3])), bias(take_optional(stack[4]));
  const uint64_t activations = stack[5];
  const std::optional<stable::Value> out_dtype = take_optional(stack[6]);

  MatmulArgs args = {x.contiguous_view(),
                     codes.view().value(),
                     input_scale.view(),
                     scale.view(),
                     bias.view(),
                     "NT",
                     {}};
  const Tensor &a = args.a, &b = args.b;
  require(b.dtype == DType::kCodes && b.sizes.size() == 2, "codes must be a uint8 matrix");
  const int64_t n = b.sizes[0], k = b.sizes[1];
  require(!is_coded(a.dtype) && !a.sizes.empty() && a.sizes.back() == k,
          "x must hold floats, with the input features last");
  require(args.b_scale && is_scale_of(*args.b_scale, b), "scale does not fit the codes");
  check_bias(args.bias, n);
  require(activations == kStatic
              ? args.a_scale && args.a_scale->dtype == DType::kFloat32 && args.a_scale->numel() == 1
              : activations < kStatic && !args.a_scale,
          "static activations, and no others, take one float32 as input_scale");
  const DType dtype = result_type(out_dtype, a);

  Sizes& sizes = args.a.sizes;
  int64_t m = 1;
  for (size_t i = 0; i + 1 < sizes.size(); ++i) m *= sizes[i];
  sizes.back() = n;
  Owned out(dtype, sizes);
  args.a.sizes = {m, k};
  args.a.strides = {k, 1};
  args.out = matrix(out.data(), dtype, m, n);
  const auto memory = round_input(args, activations);
  matmul(args);
  stack[0] = out.release();
}

void tensorwise_linear(stable::Value* stack, uint64_t, uint64_t) {
  const Owned x(stack[0]), weight(stack[1]), bias(take_optional(stack[2]));
  const double x_target = stable::float_of(stack[3]), weight_target = stable::float_of(stack[4]);
  const std::optional<stable::Value> out_dtype = take_optional(stack[5]);

  const Tensor a = x.view().value(), b = weight.view().value();
  require(!is_coded(a.dtype) && !is_coded(b.dtype) && a.sizes.size() == 2 && b.sizes.size() == 2 &&
              a.sizes[1] == b.sizes[1],
          "x and weight must be float matrices, with the input features last");
  Owned results[] = {{result_type(out_dtype, a), {a.sizes[0], b.sizes[0]}},
                     {DType::kCodes, a.sizes},
                     {DType::kFloat32, {1, 1}},
                     {DType::kCodes, b.sizes},
                     {DType::kFloat32, {1, 1}}};
  const MatmulArgs args = {*results[1].view(), *results[3].view(), results[2].view(),
                           results[4].view(),  bias.view(),        "NT",
                           *results[0].view()};
  check_bias(args.bias, b.sizes[0]);
  quantize(a, x_target, /*hybrid=*/false, std::nullopt, args.a, *args.a_scale);
  quantize(b, weight_target, /*hybrid=*/false, std::nullopt, args.b, *args.b_scale);
  matmul(args);
  for (Owned& result : results) *stack++ = result.release();
}

}  // namespace lowp
