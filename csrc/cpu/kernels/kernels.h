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
  // Writes panels that have a word for each of the span's blocks along K, and pads them to lanes.
  void (*pack_scales)(const Scale&, const Span&, Panels);
  // Multiplies the span's float32 panels by those.
  void (*scale_panels)(const Scale&, const Span&, Panels scales, Panels values);
  // Adds one row of partial sums, times its scales, to the sums, and clears it.
  void (*add_scaled)(float* sums, float* partial, float a_scale, const float* b_scales,
                     int64_t columns);
  void (*finish)(Sums, int64_t rows, int64_t columns, const Epilogue&);
};

extern const Kernels kPortableKernels;
extern const Kernels kNeonKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512BwKernels;
extern const Kernels kAvx512Kernels;

}  // namespace lowp
