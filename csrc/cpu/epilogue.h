// The scales and bias of one part of a product, applied as its sums are finished.
#pragma once

#include "cpu/product.h"

namespace lowp {

// Room for float32 sums of a part's width, valid until this thread's next call.
Sums reserve_sums(int64_t rows, int64_t columns);
Sums zeroed_sums(int64_t rows, int64_t columns);

class PartWriter {
 public:
  // Applies the scales that do not vary along K.
  PartWriter(const Product& product, const Plan& plan, const Part& part);

  // `piece` counts from the part's corner, and `sums` starts at the piece.
  void write(Sums sums, Part piece) const;

 private:
  const Kernels& kernels_;
  bool mirrored_;
  Epilogue epilogue_;
};

// The part of a product whose K is 0.
void write_bias(const Product& product, const Plan& plan, const Part& part);

}  // namespace lowp
