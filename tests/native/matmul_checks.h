// Products whose sums are exact in any order, against a scalar loop.
#pragma once

#include "cpu/matmul.h"
#include "support.h"

namespace lowp {

constexpr DType kCodeTypes[] = {DType::kCodes, DType::kInt8, DType::kE4m3, DType::kE5m2};

// Both operands run along K here. Their strides stand for the op's layouts.
inline void check_product(const Matrix& a, const Matrix& b, const std::optional<Matrix>& a_scale,
                          const std::optional<Matrix>& b_scale, DType out_type) {
  const auto values = [](const Matrix& operand, const std::optional<Matrix>& scale) {
    std::vector<float> all;
    operand.for_each([&](int64_t row, int64_t k) {
      all.push_back(operand.value(row, k) * (scale ? scale->covering(operand, row, k) : 1));
    });
    return all;
  };
  const std::vector<float> left = values(a, a_scale), right = values(b, b_scale);
  const Matrix bias = Matrix(DType::kFloat32, 1, b.rows).with_values([&](int64_t, int64_t column) {
    return a_scale ? column % 5 : 0;
  });
  const Matrix sums =
      Matrix(out_type, a.rows, b.rows).with_values([&](int64_t row, int64_t column) {
        float sum = bias.value(0, column);
        for (int64_t k = 0; k < a.columns; ++k) {
          sum += left[row * a.columns + k] * right[column * a.columns + k];
        }
        return sum;
      });
  const Tensor flat_bias = {bias.data, bias.dtype, {b.rows}, {1}};
  expect("matmul", {sums},
         [&](auto& out) { matmul({a, b, a_scale, b_scale, flat_bias, "NT", out[0]}); });
}

inline Matrix small_integers(DType dtype, int64_t rows, int64_t k, Layout layout) {
  uint32_t bits[9];
  for (int i = 0; i < 9; ++i) bits[i] = bits_of(dtype, i - 4);
  return Matrix(dtype, rows, k, layout).with_bits([&](auto...) { return bits[random_bits() % 9]; });
}

inline Matrix powers_of_two(int64_t rows, int64_t columns) {
  return Matrix(DType::kFloat32, rows, columns).with_values([](auto...) {
    return 0.5f * (1 << random_bits() % 3);
  });
}

// Each row of b holds one code among zeros, so Inf and NaN reach only their own results.
inline void check_every_code_in_products() {
  for (DType dtype : kCodeTypes) {
    for (Layout layout : {Layout::kRows, Layout::kColumns}) {
      const Matrix b = Matrix(dtype, 256, 32, layout).with_bits([](int64_t row, int64_t k) {
        return k == row % 31 ? row : 0;
      });
      for (int64_t m : {1, 17}) {
        const Matrix a = Matrix(DType::kBFloat16, m, 32).with_values([](int64_t row, int64_t k) {
          return 1 + row + k;
        });
        check_product(a, b, {}, {}, DType::kFloat32);
        check_product(a, b, {}, powers_of_two(256, 2), DType::kFloat32);
      }
    }
  }
}

// Every height of the few-rows kernels, with each place that a scale can go.
inline void check_few_rows() {
  constexpr int64_t kN = 21, kK = 108;
  int turn = 0;
  for (int64_t m = 1; m <= 9; ++m) {
    for (DType dtype : {DType::kCodes, kOtherFormats[m % 3]}) {
      for (int64_t group : {kK, int64_t(36), int64_t(12), int64_t(3)}) {
        for (Layout layout : {Layout::kRows, Layout::kColumns}) {
          const Matrix b = small_integers(dtype, kN, kK, layout);
          const Matrix scale = powers_of_two(kN, kK / group);
          const DType type = kFloatTypes[++turn % 3];
          check_product(small_integers(type, m, kK, Layout::kRows), b, {}, scale, type);
          check_product(small_integers(dtype, m, kK, Layout::kRows), b,
                        powers_of_two(m, kK / group), scale, DType::kFloat32);
        }
      }
    }
  }
}

// Every height and width of the register tile, with and without scales on its partial sums.
inline void check_tiles() {
  for (int64_t m = 13; m <= 16; ++m) {
    for (int64_t n = 27; n <= 48; n += 4) {
      const Matrix a = small_integers(DType::kCodes, m, 66, Layout::kRows);
      const Matrix b = small_integers(DType::kCodes, n, 66, Layout::kColumns);
      for (int64_t blocks : {1, 2}) {
        check_product(a, b, powers_of_two(m, blocks), powers_of_two(n, blocks), DType::kFloat32);
      }
    }
  }
}

// Every pair of layouts, with a K that takes several steps. The types and scales take turns.
inline void check_layouts() {
  constexpr int64_t kN = 30, kK = 555;
  int turn = 0;
  for (int64_t m : {2, 15}) {
    for (Layout a_layout : kLayouts) {
      for (Layout b_layout : kLayouts) {
        const Sizes scales[] = {{1, 1},      {kN, 1},   {1, kK}, {kN, 15},
                                {kN / 3, 3}, {kN, 111}, {kN, kK}};
        const Sizes& scale = scales[++turn % 7];
        const DType dtype = turn % 5 < 2 ? DType::kCodes : kOtherFormats[turn % 5 - 2];
        const DType type = kFloatTypes[turn % 3];
        const Matrix b = small_integers(dtype, kN, kK, b_layout);
        const Matrix b_scale = powers_of_two(scale[0], scale[1]);
        check_product(small_integers(type, m, kK, a_layout), b, {}, b_scale, type);
        check_product(small_integers(dtype, m, kK, a_layout), b,
                      powers_of_two(turn % 2 ? m : 1, scale[1]), b_scale, type);
      }
    }
  }
}

}  // namespace lowp
