// The codec's inner loops, as its drivers see them.
#pragma once

#include "cpu/kernels/types.h"

namespace lowp {

struct Strided {
  const char* data;
  DType dtype;
  int64_t row_stride;
  int64_t column_stride;
};

// Consecutive elements, in runs that each share one scale. The first run may be cut short.
struct Line {
  int64_t size;
  int64_t first_run;
  int64_t run;
};

struct EncodeMode {
  bool hybrid;
  bool saturate;
  bool uncached;  // a hint: the codes are too many to stay in the cache
};

struct CodecKernels {
  // Raises each run's entry of `maxima` to the float32 bits of its largest magnitude.
  void (*amax)(const char* x, DType, const Line&, uint32_t* maxima);
  void (*encode)(const char* x, DType, const Line&, const float* scales, EncodeMode, char* codes);
  void (*decode)(const char* codes, const Line&, const float* scales, DType, char* out);
  // Copies into contiguous rows. It may write up to a cache line past the end of each.
  void (*gather)(const Strided&, int64_t rows, int64_t columns, char* to, int64_t to_stride);
};

}  // namespace lowp
