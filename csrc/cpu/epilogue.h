// The scales and bias of one part of a product, applied as its sums are finished.
#pragma once

#include "cpu/product.h"

namespace lowp {

// Writes the scales that `count` rows from `row` have at `k`, then ones up to `padded`.
void read_scales(const Scale& scale, int64_t row, int64_t count, int64_t k, int64_t padded,
                 float* out);

// Room for float32 sums of a part's width, valid until this thread's next call.
Sums reserve_sums(int64_t rows, int64_t columns);

class PartWriter {
 public:
  // A scale that was already applied to operands or partial sums is left out here.
  PartWriter(const Product& product, const Plan& plan, const Part& part, bool scale_a,
             bool scale_b);

  // `piece` counts from the part's corner, and `sums` starts at the piece.
  void write(Sums sums, const Part& piece) const;

 private:
  const Kernels& kernels_;
  Epilogue epilogue_;
};

// The part of a product whose K is 0.
void write_bias(const Product& product, const Plan& plan, const Part& part);

}  // namespace lowp
