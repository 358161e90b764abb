// Products with a few rows, where reading b is the cost: its codes are decoded inside the
// multiplying kernels. Only the rows of a are unpacked.
#include <algorithm>

#include "cpu/epilogue.h"

namespace lowp {
namespace {

// Where b is staged, or read by a second call, it goes by in strips that stay in the cache.
constexpr int64_t kStripBytes = 32768;

int64_t strip_size(bool needed, int64_t lines, int64_t line_bytes) {
  return needed ? round_up(ceil_div(kStripBytes, line_bytes), 8) : lines;
}

// With the spare rows that the kernels may work on: see `Readers`.
int64_t with_spare_rows(const Product& product, int64_t rows) {
  const bool rounds = is_other_format(product.b.dtype) && rows % kMaxTileRows > 4;
  return rounds ? round_up(rows, kMaxTileRows) : rows;
}

// Rows of a as words, times any scales that the plan puts on them.
Panels pack_rows(const Product& product, const Plan& plan, const Span& span) {
  thread_local Scratch<uint32_t> scratch;
  const Engine& engine = *plan.engine;
  const int64_t stride = round_up(span.k, kCacheLine) / engine.depth + engine.lanes;
  const int64_t height = with_spare_rows(product, span.rows);
  const Panels rows = {scratch.reserve(height * stride), stride};
  std::fill(rows.data + span.rows * stride, rows.data + height * stride, 0);
  const Block a = product.a.along_k(span);
  for (int64_t row = 0; row < span.rows; ++row) {
    uint32_t* words = rows.data + row * stride;
    readers_of(engine, a.dtype)
        .pack_row(a.data + row * a.stride * size_of(a.dtype), a.dtype, span.k, words);
    float* values = reinterpret_cast<float*>(words);
    if (plan.a_scaling == Scaling::kValues) {
      scale_row(product.a.scale, span.row + row, span.k0, span.k, values);
    }
    if (plan.b_scaling == Scaling::kValuesOfA)
      scale_row(product.b.scale, 0, span.k0, span.k, values);
  }
  return rows;
}

// Works out which scale each lane of the dot kernel needs, once for all rows of b.
class LaneScaler {
 public:
  // `span` is of a.
  void prepare(const Product& product, const Plan& plan, const Span& span) {
    const Scale a = on_partial_sums(product.a.scale, plan.a_scaling);
    const bool on_values = plan.b_scaling == Scaling::kValues;
    b_ = on_values ? product.b.scale : on_partial_sums(product.b.scale, plan.b_scaling);
    scales_ = {};
    if (!varies_along_k(a) && !varies_along_k(b_)) return;
    scales_.scaling = on_values ? Scaling::kValues : Scaling::kPartialSums;
    const int64_t lanes = plan.engine->lanes, lane_width = on_values ? 1 : 4;
    const int64_t size = round_up(span.k, 4 * lanes) / lane_width;
    int32_t* blocks = block_scratch_.reserve(size + size / lanes);
    if (varies_along_k(a)) {
      const int64_t height = with_spare_rows(product, span.rows);
      float* a_scales = a_scratch_.reserve(height * size);
      std::fill(a_scales + span.rows * size, a_scales + height * size, 0.0f);
      find_blocks(a, span, lane_width, size, blocks);
      for (int64_t row = 0; row < span.rows; ++row) {
        const Span own = blocks_of(a, {span.row + row, 1, span.k0, span.k});
        const float* first = reinterpret_cast<const float*>(matrix_of(a, own).data);
        for (int64_t i = 0; i < size; ++i) a_scales[row * size + i] = first[blocks[i] * a.k_stride];
      }
      scales_.a = a_scales;
      scales_.a_stride = size;
    }
    find_blocks(b_, span, lane_width, size, blocks);
    int32_t* windows = blocks + size;
    scales_.by_registers = scales_by_registers(lanes) && !on_values && !scales_.a &&
                           b_.k_block % (4 * lanes) == 0 && span.k % (4 * lanes) == 0;
    const int64_t window_size = scales_.by_registers ? 1 : lanes;
    const int32_t last_window = int32_t(std::max<int64_t>(0, blocks_of(b_, span).k - window_size));
    for (int64_t i = 0; i < size / lanes; ++i) {
      const int32_t window = windows[i] = std::min(blocks[i * lanes], last_window);
      for (int64_t lane = 0; lane < lanes; ++lane) blocks[i * lanes + lane] -= window;
    }
    scales_.windows = windows;
    scales_.picks = blocks;
  }

  bool takes_quads() const {
    return scales_.scaling == Scaling::kPartialSums && !scales_.by_registers;
  }
  bool stages() const { return b_.k_stride > 1; }

  // `strip` is of b.
  LaneScales of(const Span& strip) const {
    LaneScales scales = scales_;
    if (scales.scaling == Scaling::kResult) return scales;
    const Span blocks = blocks_of(b_, strip);
    const Strided rows = with_contiguous_rows(matrix_of(b_, blocks), blocks.rows, blocks.k);
    scales.b = {reinterpret_cast<const float*>(rows.data), rows.row_stride, 1, b_.row_block, 0};
    scales.first_row = strip.row % b_.row_block;
    scales.block_count = blocks.k;
    return scales;
  }

 private:
  // Lanes past the end of K stay in the last block.
  static void find_blocks(const Scale& scale, const Span& span, int64_t lane_width, int64_t size,
                          int32_t* blocks) {
    int64_t end = scale.k_block - span.k0 % scale.k_block;
    for (int32_t lane = 0, block = 0; lane < size; ++lane) {
      if (end <= lane * lane_width && end < span.k) end += scale.k_block, ++block;
      blocks[lane] = block;
    }
  }

  Scratch<int32_t> block_scratch_;
  Scratch<float> a_scratch_;
  Scale b_ = kNoScale;
  LaneScales scales_ = {};
};

// Adds the products of rows of a, which start at `span.k0`, and a span of b.
void add_by_axpy(const Operand& b, const Span& span, const Engine& engine, Panels a, int64_t rows,
                 Sums sums) {
  const int64_t strip = strip_size(rows > engine.tile_rows || b.is_strided(), span.k, span.rows);
  for (int64_t k = 0; k < span.k; k += strip) {
    const Block codes = b.across_k({span.row, span.rows, span.k0 + k, std::min(strip, span.k - k)});
    for (int64_t row = 0; row < rows; row += engine.tile_rows) {
      readers_of(engine, b.dtype)
          .axpy[std::min<int64_t>(engine.tile_rows, rows - row) - 1](
              {a.data + row * a.stride + k / engine.depth, a.stride, codes,
               Sums{sums.data + row * sums.stride, sums.stride}});
    }
  }
}

}  // namespace

void multiply_by_dots(const Product& product, const Plan& plan, const Part& part) {
  thread_local LaneScaler lane_scaler;
  LaneScaler& scaler = lane_scaler;
  const Engine& engine = *plan.engine;
  const int64_t most = engine.tile_rows;
  const Sums sums = zeroed_sums(with_spare_rows(product, part.rows), part.columns);
  for (int64_t k0 = 0; k0 < product.k; k0 += plan.k_step) {
    const int64_t k = std::min(plan.k_step, product.k - k0);
    const Panels a = pack_rows(product, plan, {part.row, part.rows, k0, k});
    scaler.prepare(product, plan, {part.row, part.rows, k0, k});
    for (int64_t row = 0; scaler.takes_quads() && row < part.rows; ++row) {
      engine.to_quad_order(a.data + row * a.stride, k);
    }
    const bool staged = product.b.is_strided() || scaler.stages();
    const int64_t strip = strip_size(part.rows > most || staged, part.columns, k);
    for (int64_t column = 0; column < part.columns; column += strip) {
      const Span span = {part.column + column, std::min(strip, part.columns - column), k0, k};
      const Block codes = product.b.along_k(span);
      LaneScales scales = scaler.of(span);
      for (int64_t row = 0; row < part.rows; row += most) {
        if (scales.a && row > 0) scales.a += most * scales.a_stride;
        const Sums corner = {sums.data + row * sums.stride + column, sums.stride};
        readers_of(engine, codes.dtype)
            .dot[std::min(most, part.rows - row) - 1](
                {a.data + row * a.stride, a.stride, codes, corner}, scales);
      }
    }
  }
  PartWriter(product, plan, part).write(sums, {0, part.rows, 0, part.columns});
}

void multiply_by_axpy(const Product& product, const Plan& plan, const Part& part) {
  thread_local std::vector<Segment> segments;
  const Scale a_summed = on_partial_sums(product.a.scale, plan.a_scaling);
  const Scale b_summed = on_partial_sums(product.b.scale, plan.b_scaling);
  const bool scales_sums = plan.scales_sums();
  // Under the sums lie the partial sums, and under those a row of b's scales.
  const int64_t height = with_spare_rows(product, part.rows);
  const Sums sums = zeroed_sums(scales_sums ? part.rows + height + 1 : height, part.columns);
  const Sums partial = {sums.data + scales_sums * part.rows * sums.stride, sums.stride};
  for (int64_t k0 = 0; k0 < product.k; k0 += plan.k_step) {
    const int64_t k = std::min(plan.k_step, product.k - k0);
    const Panels a = pack_rows(product, plan, {part.row, part.rows, k0, k});
    find_segments(a_summed, b_summed, k0, k, segments);
    int64_t start = 0;
    for (const Segment& segment : segments) {
      const Span span = {part.column, part.columns, k0 + start, segment.end - start};
      add_by_axpy(product.b, span, *plan.engine, {a.data + start / plan.engine->depth, a.stride},
                  part.rows, partial);
      start = segment.end;
      if (!scales_sums) continue;
      float a_scales[kCacheLine];
      float* b_scales = partial.data + height * sums.stride;
      read_scales(a_summed, part.row, part.rows, span.k0, a_scales);
      read_scales(b_summed, part.column, part.columns, span.k0, b_scales);
      for (int64_t row = 0; row < part.rows; ++row) {
        plan.kernels->add_scaled(sums.data + row * sums.stride, partial.data + row * sums.stride,
                                 a_scales[row], b_scales, part.columns);
      }
    }
  }
  PartWriter(product, plan, part).write(sums, {0, part.rows, 0, part.columns});
}

}  // namespace lowp
