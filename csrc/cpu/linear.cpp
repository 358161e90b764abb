#include "cpu/linear.h"

#include <stdexcept>

#include "cpu/codec.h"
#include "cpu/matmul.h"

namespace lowp {
namespace {

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(std::string("frozen layer: ") + problem);
}

Tensor matrix(void* data, DType dtype, int64_t rows, int64_t columns) {
  return {static_cast<char*>(data), dtype, {rows, columns}, {columns, 1}};
}

bool is_scale_of(const Tensor& scale, const Tensor& codes) {
  return scale.dtype == DType::kFloat32 && scale.sizes.size() == 2 &&
         scale.sizes[0] == codes.sizes[0] && scale.sizes[1] > 0 &&
         codes.sizes[1] % scale.sizes[1] == 0;
}

}  // namespace

void linear(Tensor x, Activations activations, float target, std::optional<Tensor> input_scale,
            Tensor codes, Tensor scale, std::optional<Tensor> bias, Tensor out) {
  require(codes.dtype == DType::kCodes && codes.sizes.size() == 2, "codes must be a uint8 matrix");
  const int64_t n = codes.sizes[0], k = codes.sizes[1];
  require(x.numel() > 0 && !x.sizes.empty() && x.sizes.back() == k, "x does not fit the codes");
  const int64_t m = x.numel() / k;
  require(out.numel() == m * n, "the result does not fit the codes");
  require(is_scale_of(scale, codes), "scale must be float32, with a row for each row of codes");
  require(!bias || (bias->dtype != DType::kCodes && bias->sizes == Sizes{n}),
          "bias must hold a float for each output feature");

  Tensor a = matrix(x.data, x.dtype, m, k);
  std::optional<Tensor> a_scale;
  std::vector<uint8_t> a_codes(activations == Activations::kFloat ? 0 : m * k);
  std::vector<float> scales(activations == Activations::kRow ? m : 1);
  if (activations != Activations::kFloat) {
    Tensor encoded = matrix(a_codes.data(), DType::kCodes, m, k);
    if (activations == Activations::kStatic) {
      require(input_scale && input_scale->dtype == DType::kFloat32 && input_scale->numel() == 1,
              "input_scale must be one float32");
      a_scale = matrix(input_scale->data, DType::kFloat32, 1, 1);
      encode(a, a_scale, /*hybrid=*/false, /*saturate=*/true, encoded);
    } else {
      a_scale = matrix(scales.data(), DType::kFloat32, int64_t(scales.size()), 1);
      quantize(a, target, /*hybrid=*/false, std::nullopt, encoded, *a_scale);
    }
    a = std::move(encoded);
  }
  matmul({std::move(a), std::move(codes), std::move(a_scale), std::move(scale), std::move(bias),
          "NT", matrix(out.data, out.dtype, m, n)});
}

}  // namespace lowp
