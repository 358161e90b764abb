// One matrix product, out[m, n] = sum over k of a[m, k] * b[n, k], and the plan for computing it.
#pragma once

#include "cpu/memory.h"

namespace lowp {

// Transposes are strides, so every layout looks the same from here on.
struct Operand {
  const char* data;
  DType dtype;
  int64_t row_stride;
  int64_t k_stride;
  Scale scale;

  Strided from(int64_t row, int64_t k) const {
    return {data + (row * row_stride + k * k_stride) * size_of(dtype), dtype, row_stride, k_stride};
  }
  bool scale_varies_along_k() const { return scale.k_stride != 0; }
  // Whether the codes of neighbouring rows lie side by side, and not those along K.
  bool runs_across_k() const { return dtype == DType::kCodes && row_stride == 1 && k_stride != 1; }
};

struct Product {
  Operand a, b;
  int64_t m, n, k;
  Strided bias;  // one row, or null
  char* out;     // contiguous
  DType out_dtype;
};

enum class Method {
  kNoSums,  // K is 0
  kDot,     // few rows, and b runs along K
  kAxpy,    // few rows, and b runs across K
  kStream,  // some tens of rows, and b runs along K
  kBlocked,
};

// Where the scales meet the float32 numbers.
enum class Scaling {
  kResult,       // none varies along K
  kPartialSums,  // both are constant over segments of K
  kOperands,     // they change too often for that
};

struct Plan {
  const Kernels* kernels;
  const Engine* engine;
  Method method;
  Scaling scaling;
  int64_t segment;    // for kPartialSums
  int64_t part_rows;  // the result is cut into parts of this shape, one task each
  int64_t part_columns;
  int64_t k_step;       // how much of K is packed at a time
  int64_t column_step;  // how many of a part's columns are packed at a time
};

// A rectangle of the result.
struct Part {
  int64_t row, rows, column, columns;
};

// `workers` is the number of threads that this product should keep busy. It changes the parts but
// never the order of a sum, so results do not depend on the thread count.
Plan make_plan(const Product& product, const Kernels& kernels, int64_t workers);

void multiply_thin(const Product& product, const Plan& plan, const Part& part);
void multiply_streamed(const Product& product, const Plan& plan, const Part& part);
void multiply_blocked(const Product& product, const Plan& plan, const Part& part);

}  // namespace lowp
