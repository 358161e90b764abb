// The general product. A part's float32 sums stay in L2 while K goes by in steps:
//
//   for each step of K:              decode the part's rows of a into panels
//     for each step of columns:      decode that block of b into panels
//       for each tile of registers:  multiply, and after the last of K write the result
//
// While the tiles of one block run, they prefetch the codes of the next.
#include <algorithm>

#include "cpu/epilogue.h"

namespace lowp {
namespace {

// Some rows of an operand over some of K.
struct Span {
  int64_t row, rows, k0, k;
};

// The cache lines that the next packing will read, handed out evenly to the tiles before it.
class PrefetchQueue {
 public:
  void add(const Operand& operand, const Span& span) {
    const bool across = operand.runs_across_k();
    if (!across && operand.k_stride != 1) return;
    const int64_t size = size_of(operand.dtype);
    const char* start = operand.from(span.row, span.k0).data;
    const int64_t stride = (across ? operand.k_stride : operand.row_stride) * size;
    const int64_t bytes = (across ? span.rows : span.k) * size;
    const bool aligned = (uintptr_t(start) | stride) % kCacheLine == 0;
    blocks_[count_++] = {start, stride, across ? span.k : span.rows,
                         ceil_div(bytes, kCacheLine) + !aligned};
  }

  void share_among(int64_t calls, int64_t steps) {
    int64_t total = 0;
    for (int i = 0; i < count_; ++i) total += blocks_[i].runs * blocks_[i].length;
    for (int i = 0; i < count_; ++i) {
      int64_t& length = blocks_[i].length;
      length = std::min(length, steps);
      runs_per_call_[i] = std::min(ceil_div(total, calls * length), steps / length);
    }
  }

  Lines take() {
    if (next_ == count_) return {};
    Lines& left = blocks_[next_];
    Lines taken = left;
    taken.runs = std::min(left.runs, runs_per_call_[next_]);
    left.runs -= taken.runs;
    if (left.runs == 0) {
      ++next_;
    } else {
      left.start += taken.runs * left.stride;
    }
    return taken;
  }

 private:
  Lines blocks_[2];
  int64_t runs_per_call_[2];
  int count_ = 0, next_ = 0;
};

// An operand's current block, decoded, with the scales of its segments where those are needed.
class PackedBlock {
 public:
  void pack(const Operand& operand, const Span& span, const Plan& plan) {
    const Engine& engine = *plan.engine;
    // Packing works in whole cache lines of codes. The extra lanes keep panels off each other's
    // sets.
    padded_rows_ = round_up(span.rows, kCacheLine);
    panels_.stride = (round_up(span.k, kCacheLine) / engine.depth + 1) * engine.lanes;
    panels_.data = words_.reserve(padded_rows_ / engine.lanes * panels_.stride);

    Strided source = operand.from(span.row, span.k0);
    if (operand.runs_across_k()) {
      engine.pack_across_k({source.data, source.dtype, operand.k_stride, span.rows, span.k},
                           panels_);
    } else {
      source = with_contiguous_rows(source, span.rows, span.k);
      engine.pack_along_k({source.data, source.dtype, source.row_stride, span.rows, span.k},
                          panels_);
    }

    if (plan.scaling == Scaling::kOperands && operand.scale.data) {
      plan.kernels->scale_panels(panels_, operand.scale, span.row, span.rows, span.k0, span.k);
    } else if (plan.scaling == Scaling::kPartialSums) {
      scales_ = scale_scratch_.reserve(span.k / plan.segment * padded_rows_);
      for (int64_t i = 0; i < span.k / plan.segment; ++i) {
        read_scales(operand.scale, span.row, span.rows, span.k0 + i * plan.segment, padded_rows_,
                    scales_ + i * padded_rows_);
      }
    }
  }

  Panels panels() const { return panels_; }
  const float* scales(int64_t segment) const { return scales_ + segment * padded_rows_; }

 private:
  Scratch<uint32_t> words_;
  Scratch<float> scale_scratch_;
  Panels panels_ = {};
  float* scales_ = nullptr;
  int64_t padded_rows_ = 0;
};

struct Workspace {
  PackedBlock a, b;
  PrefetchQueue queue;
};

// Multiplies the packed blocks into `block`, a rectangle counted from the part's corner.
void multiply_block(Workspace& work, const Plan& plan, const Part& block, int64_t k, Sums sums,
                    bool first, const PartWriter* writer) {
  const Engine& engine = *plan.engine;
  const int64_t lanes = engine.lanes, tile_width = engine.tile_panels * lanes;
  const int64_t segments = ceil_div(k, plan.segment);
  const int64_t steps = ceil_div(std::min(k, plan.segment), engine.depth);
  const int64_t panel_count = ceil_div(block.columns, lanes);
  const Panels a = work.a.panels(), b = work.b.panels();
  work.queue.share_among(
      segments * ceil_div(block.rows, engine.tile_rows) * ceil_div(block.columns, tile_width),
      steps);

  TileArgs args = {};
  args.steps = steps;
  for (int64_t row = 0; row < block.rows; row += engine.tile_rows) {
    const int64_t rows = std::min<int64_t>(engine.tile_rows, block.rows - row);
    const uint32_t* a_rows = a.data + row / lanes * a.stride + row % lanes;
    for (int64_t panel = 0; panel < panel_count; panel += engine.tile_panels) {
      const int64_t column = panel * lanes;
      const int64_t panels = std::min<int64_t>(engine.tile_panels, panel_count - panel);
      args.sums = {sums.data + row * sums.stride + block.column + column, sums.stride};
      for (int64_t segment = 0; segment < segments; ++segment) {
        const int64_t skip = segment * steps * lanes;
        args.a = a_rows + skip;
        args.b = {b.data + panel * b.stride + skip, b.stride};
        args.accumulate = !first || segment > 0;
        if (plan.scaling == Scaling::kPartialSums) {
          args.a_scales = work.a.scales(segment) + row;
          args.b_scales = work.b.scales(segment) + column;
        }
        args.prefetch = work.queue.take();
        engine.tile[rows - 1][panels - 1](args);
      }
      if (!writer) continue;
      const int64_t columns = std::min(tile_width, block.columns - column);
      writer->write(args.sums, {row, rows, block.column + column, columns});
    }
  }
}

}  // namespace

void multiply_blocked(const Product& product, const Plan& plan, const Part& part) {
  thread_local Workspace workspace;
  Workspace& work = workspace;
  const bool scale_result = plan.scaling == Scaling::kResult;
  const PartWriter writer(product, plan, part, scale_result, scale_result);
  const Sums sums = reserve_sums(part.rows, part.columns);
  const auto a_span = [&](int64_t k0) {
    return Span{part.row, part.rows, k0, std::min(plan.k_step, product.k - k0)};
  };
  const auto b_span = [&](int64_t k0, int64_t column) {
    const int64_t columns = std::min(plan.column_step, part.columns - column);
    return Span{part.column + column, columns, k0, a_span(k0).k};
  };

  for (int64_t k0 = 0; k0 < product.k; k0 += plan.k_step) {
    const int64_t next_k = k0 + plan.k_step;
    work.a.pack(product.a, a_span(k0), plan);
    for (int64_t column = 0; column < part.columns; column += plan.column_step) {
      const Span span = b_span(k0, column);
      work.b.pack(product.b, span, plan);
      work.queue = {};
      if (column + plan.column_step < part.columns) {
        work.queue.add(product.b, b_span(k0, column + plan.column_step));
      } else if (next_k < product.k) {
        work.queue.add(product.b, b_span(next_k, 0));
        work.queue.add(product.a, a_span(next_k));
      }
      multiply_block(work, plan, {0, part.rows, column, span.rows}, span.k, sums, k0 == 0,
                     next_k < product.k ? nullptr : &writer);
    }
  }
}

}  // namespace lowp
