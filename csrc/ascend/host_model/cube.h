// The cube core's arithmetic, and the documented limits on its tiling.
#pragma once

#include "ascend/host_model/memory.h"

namespace AscendC::tiling {

struct TCubeTiling {
  int32_t usedCoreNum, M, N, Ka, Kb, singleCoreM, singleCoreN, singleCoreK, baseM, baseN, baseK;
  int32_t depthA1, depthB1, stepM, stepN, stepKa, stepKb, dbL0A, dbL0B, dbL0C;
};

}  // namespace AscendC::tiling

namespace lowp::model {

void check_cube_tiling(const AscendC::tiling::TCubeTiling& tiling, int64_t element_bytes);

// A row-major copy, in float32, of a matrix in global memory.
template <class T>
std::vector<float> fetch(const T* data, int64_t rows, int64_t columns, int64_t pitch,
                         bool is_transposed) {
  const int64_t lines = is_transposed ? columns : rows, width = is_transposed ? rows : columns;
  require(pitch >= width, "a matmul's operand is wider than its whole matrix");
  std::vector<float> values(rows * columns);
  const int64_t line_step = is_transposed ? 1 : columns, step = is_transposed ? columns : 1;
  for (int64_t line = 0; line < lines; ++line) {
    touch_global(data + line * pitch, width * sizeof(T), Access::kRead);
    float* target = values.data() + line * line_step;
    for (int64_t i = 0; i < width; ++i) target[i * step] = to_float(data[line * pitch + i]);
  }
  return values;
}

void multiply(const std::vector<float>& a, const std::vector<float>& b, int64_t m, int64_t n,
              int64_t k, float* c, int64_t pitch, bool add);

}  // namespace lowp::model
