#include "cpu/epilogue.h"

#include <algorithm>

namespace lowp {
namespace {

// Kernels handle up to a cache line of codes, and so that many columns, at a time.
int64_t padded(int64_t columns) { return round_up(columns, kCacheLine); }

}  // namespace

void read_scales(const Scale& scale, int64_t row, int64_t count, int64_t k, int64_t padded,
                 float* out) {
  std::fill(out + (scale.data ? count : 0), out + padded, 1.0f);
  if (!scale.data) return;
  const int64_t stride = scale.row_stride;
  const float* source =
      scale.data + row / scale.row_block * stride + k / scale.k_block * scale.k_stride;
  if (scale.row_block == 1) {
    for (int64_t i = 0; i < count; ++i) out[i] = source[i * stride];
    return;
  }
  int64_t run = scale.row_block - row % scale.row_block;
  for (int64_t at = 0, index = 0; at < count; at += run, run = scale.row_block, ++index) {
    std::fill_n(out + at, std::min(run, count - at), source[index * stride]);
  }
}

Sums reserve_sums(int64_t rows, int64_t columns) {
  thread_local Scratch<float> scratch;
  // An odd number of cache lines, so that the rows do not compete for the same cache sets.
  const int64_t stride = padded(columns) + kCacheLine / sizeof(float);
  return {scratch.reserve(rows * stride), stride};
}

PartWriter::PartWriter(const Product& product, const Plan& plan, const Part& part, bool scale_a,
                       bool scale_b)
    : kernels_(*plan.kernels) {
  thread_local Scratch<float> scratch;
  const int64_t width = padded(part.columns);
  float* column_scales = scratch.reserve(2 * width + part.rows);
  float* bias = column_scales + width;
  float* row_scales = bias + width;
  read_scales(scale_a ? product.a.scale : Scale{}, part.row, part.rows, 0, part.rows, row_scales);
  read_scales(scale_b ? product.b.scale : Scale{}, part.column, part.columns, 0, width,
              column_scales);
  std::fill_n(bias, width, 0.0f);
  if (product.bias.data) {
    Strided source = product.bias;
    source.data += part.column * source.column_stride * size_of(source.dtype);
    source = with_contiguous_rows(source, 1, part.columns);
    kernels_.float32.pack_row(source.data, source.dtype, part.columns,
                              reinterpret_cast<uint32_t*>(bias));
  }
  char* out = product.out + (part.row * product.n + part.column) * size_of(product.out_dtype);
  epilogue_ = {row_scales, column_scales, bias, out, product.out_dtype, product.n};
}

void PartWriter::write(Sums sums, const Part& piece) const {
  Epilogue moved = epilogue_;
  moved.row_scales += piece.row;
  moved.column_scales += piece.column;
  moved.bias += piece.column;
  moved.out += (piece.row * moved.out_stride + piece.column) * size_of(moved.out_dtype);
  kernels_.finish(sums, piece.rows, piece.columns, moved);
}

void write_bias(const Product& product, const Plan& plan, const Part& part) {
  const Sums zeros = reserve_sums(1, part.columns);
  std::fill_n(zeros.data, zeros.stride, 0.0f);
  const PartWriter writer(product, plan, part, false, false);
  writer.write({zeros.data, 0}, {0, part.rows, 0, part.columns});
}

}  // namespace lowp
