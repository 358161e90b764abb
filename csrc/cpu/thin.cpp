// Products with a few rows, where reading b is the cost: its codes are decoded inside the
// multiplying kernels. Only the rows of a are unpacked.
#include <algorithm>

#include "cpu/epilogue.h"

namespace lowp {
namespace {

// With more rows than one kernel takes, b is read in strips that stay cached for the second call.
constexpr int64_t kStripBytes = 32768;
constexpr int64_t kReadAheadBytes = 16384;

ThinArgs strip_of(ThinArgs args, const Plan& plan, int64_t start, int64_t size) {
  args.b.data += start * args.b.stride;
  if (plan.method == Method::kAxpy) {
    args.a += start / plan.engine->depth;
    args.b.k = std::min(size, args.b.k - start);
    return args;
  }
  args.b.rows = std::min(size, args.b.rows - start);
  args.sums.data += start;
  if (args.b_scales) args.b_scales += start;
  return args;
}

void multiply_rows(const ThinArgs& args, const Plan& plan, int64_t rows) {
  const bool dot = plan.method == Method::kDot;
  const auto& kernels = dot ? plan.engine->dot : plan.engine->axpy;
  const int64_t most = dot ? plan.engine->tile_rows : kMaxAxpyRows;
  if (rows <= most) return kernels[rows - 1](args);
  const int64_t lines = dot ? args.b.rows : args.b.k;
  const int64_t strip = round_up(ceil_div(kStripBytes, dot ? args.b.k : args.b.rows), 8);
  for (int64_t start = 0; start < lines; start += strip) {
    for (int64_t row = 0; row < rows; row += most) {
      ThinArgs piece = strip_of(args, plan, start, strip);
      piece.a += row * args.a_stride;
      piece.sums.data += row * args.sums.stride;
      kernels[std::min(most, rows - row) - 1](piece);
    }
  }
}

}  // namespace

void multiply_streamed(const Product& product, const Plan& plan, const Part& part) {
  thread_local Scratch<uint32_t> a_scratch;
  const Engine& engine = *plan.engine;
  const Operand& b = product.b;
  const int64_t panels = ceil_div(part.rows, engine.lanes), strip = engine.lanes;

  const Sums sums = reserve_sums(panels * engine.lanes, part.columns);
  std::fill_n(sums.data, panels * engine.lanes * sums.stride, 0.0f);
  for (int64_t k0 = 0; k0 < product.k; k0 += plan.k_step) {
    const int64_t k = std::min(plan.k_step, product.k - k0);
    const int64_t a_stride = (round_up(k, kCacheLine) / engine.depth + 1) * engine.lanes;
    uint32_t* a = a_scratch.reserve(panels * a_stride);
    const Strided source = with_contiguous_rows(product.a.from(part.row, k0), part.rows, k);
    engine.pack_along_k({source.data, source.dtype, source.row_stride, part.rows, k},
                        {a, a_stride});
    for (int64_t column = 0; column < part.columns; column += strip) {
      const Block codes = {b.from(part.column + column, k0).data, b.dtype, b.row_stride,
                           std::min(strip, part.columns - column), k};
      for (int64_t panel = 0; panel < panels; panel += 2) {
        const Sums corner = {sums.data + panel * engine.lanes * sums.stride + column, sums.stride};
        engine.stream[panel + 1 < panels](
            {a + panel * a_stride, a_stride, codes, corner, nullptr, 0, strip * b.row_stride});
      }
    }
  }
  PartWriter(product, plan, part, true, true).write(sums, {0, part.rows, 0, part.columns});
}

void multiply_thin(const Product& product, const Plan& plan, const Part& part) {
  thread_local Scratch<uint32_t> a_scratch;
  thread_local Scratch<float> scale_scratch;
  const Engine& engine = *plan.engine;
  const Operand& b = product.b;
  const bool scaled = plan.scaling == Scaling::kPartialSums;

  const Sums sums = reserve_sums(part.rows, part.columns);
  std::fill_n(sums.data, part.rows * sums.stride, 0.0f);
  for (int64_t k0 = 0; k0 < product.k; k0 += plan.k_step) {
    const int64_t k = std::min(plan.k_step, product.k - k0);
    const int64_t a_stride = round_up(k, kCacheLine) / engine.depth + engine.lanes;
    uint32_t* a = a_scratch.reserve(part.rows * a_stride);
    const Strided source = with_contiguous_rows(product.a.from(part.row, k0), part.rows, k);
    for (int64_t row = 0; row < part.rows; ++row) {
      const char* data = source.data + row * source.row_stride * size_of(source.dtype);
      engine.pack_row(data, source.dtype, k, a + row * a_stride);
    }
    float* scales = scaled ? scale_scratch.reserve(k / plan.segment * sums.stride) : nullptr;
    for (int64_t i = 0; scaled && i < k / plan.segment; ++i) {
      read_scales(b.scale, part.column, part.columns, k0 + i * plan.segment, sums.stride,
                  scales + i * sums.stride);
    }
    const int64_t b_stride = plan.method == Method::kDot ? b.row_stride : b.k_stride;
    const Block codes = {b.from(part.column, k0).data, b.dtype, b_stride, part.columns, k};
    const int64_t ahead = ceil_div(kReadAheadBytes, k) * b_stride;
    multiply_rows({a, a_stride, codes, sums, scales, plan.segment, ahead}, plan, part.rows);
  }
  PartWriter(product, plan, part, true, !scaled).write(sums, {0, part.rows, 0, part.columns});
}

}  // namespace lowp
