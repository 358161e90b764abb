// Element types and arithmetic on sizes.
#pragma once

#include <cstdint>

namespace lowp {

enum class DType { kFloat32, kBFloat16, kFloat16, kCodes };

static constexpr int64_t size_of(DType dtype) {
  return dtype == DType::kFloat32 ? 4 : dtype == DType::kCodes ? 1 : 2;
}
static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

constexpr int kCacheLine = 64;

}  // namespace lowp
