// amax, quantize, encode and dequantize. Outputs and scales are contiguous, and a scale's shape
// gives the blocks. Rows of dimension 0 from `valid_rows` on count as zeros.
#pragma once

#include <optional>

#include "common/tensor.h"
#include "cpu/kernels/kernels.h"

namespace lowp {

constexpr float kDefaultTarget = 15;  // also that of the input of a frozen layer

void amax(const Tensor& x, std::optional<int64_t> valid_rows, const Tensor& out);
// With a seed, these two round stochastically.
void quantize(const Tensor& x, float target, bool hybrid, std::optional<int64_t> valid_rows,
              const Tensor& codes, const Tensor& scale, std::optional<int64_t> seed = {});
void encode(const Tensor& x, const std::optional<Tensor>& scale, bool hybrid, bool saturate,
            const Tensor& codes, std::optional<int64_t> seed = {});
// To nearest and saturating, in the format of `codes`.
void encode_valid_rows(const Tensor& x, const Tensor& scale, std::optional<int64_t> valid_rows,
                       const Tensor& codes);
void dequantize(const Tensor& codes, const std::optional<Tensor>& scale, const Tensor& out);

}  // namespace lowp
