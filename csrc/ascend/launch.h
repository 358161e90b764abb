// Queues each kernel on a stream. The types pick the variant. launch.asc defines these.
#pragma once

#include "ascend/arguments.h"

namespace lowp::ascend {

struct Grid {
  uint32_t cores;
  void* stream;
};

void launch_amax(Grid grid, DType x, const AmaxArguments& args);
void launch_quantize(Grid grid, DType x, const QuantizeArguments& args);
void launch_encode(Grid grid, DType x, const EncodeArguments& args);
void launch_dequantize(Grid grid, DType out, const DequantizeArguments& args);
void launch_multiply(Grid grid, DType operands, bool transpose_a, bool transpose_b,
                     const MultiplyArguments& args);
void launch_finish(Grid grid, DType out, const FinishArguments& args);

}  // namespace lowp::ascend
