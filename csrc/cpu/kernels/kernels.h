// The table of inner loops that each instruction set fills in. The drivers one folder up tile,
// thread and stage the work, and reach the hardware only through this table.
#pragma once

#include "cpu/kernels/codec_table.h"
#include "cpu/kernels/engine.h"

namespace lowp {

struct Kernels {
  CodecKernels codec;
  Engine float32;
  const Engine* bfloat16;  // null without a bfloat16 dot product
  // Multiplies float32 panels, which hold `rows` by `k` from (`row0`, `k0`), by their scales.
  void (*scale_panels)(Panels, const Scale&, int64_t row0, int64_t rows, int64_t k0, int64_t k);
  void (*finish)(Sums, int64_t rows, int64_t columns, const Epilogue&);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;

}  // namespace lowp
