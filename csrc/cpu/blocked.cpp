// The general product. A part's float32 sums stay in L2 while K goes by in steps:
//
//   for each step of K:              decode the part's rows of a into panels
//     for each step of columns:      decode that block of b into panels
//       for each tile of registers:  multiply, and after the last of K write the result
//
// While the tiles of one block run, they prefetch the codes of the next.
#include <algorithm>

#include "cpu/epilogue.h"
#include "cpu/packed_block.h"

namespace lowp {
namespace {

// The cache lines that the next packing will read, handed out evenly to the tiles before it.
class PrefetchQueue {
 public:
  void add(const Operand& operand, const Span& span) {
    add(operand.from(span.row, span.k0), span.rows, span.k);
    if (!varies_along_k(operand.scale)) return;
    const Span blocks = blocks_of(operand.scale, span);
    add(matrix_of(operand.scale, blocks), blocks.rows, blocks.k);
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
  void add(Strided matrix, int64_t rows, int64_t columns) {
    if (columns == 1 || (rows > 1 && matrix.row_stride < matrix.column_stride)) {
      std::swap(matrix.row_stride, matrix.column_stride);
      std::swap(rows, columns);
    }
    const int64_t size = size_of(matrix.dtype), stride = matrix.row_stride * size;
    const int64_t bytes = ((columns - 1) * matrix.column_stride + 1) * size;
    if (matrix.column_stride * size > kCacheLine) return;
    const bool aligned = (uintptr_t(matrix.data) | stride) % kCacheLine == 0;
    blocks_[count_++] = {matrix.data, stride, rows, ceil_div(bytes, kCacheLine) + !aligned};
  }

  Lines blocks_[4];
  int64_t runs_per_call_[4];
  int count_ = 0, next_ = 0;
};

struct Workspace {
  PackedBlock a, b;
  PrefetchQueue queue;
  std::vector<Segment> segments;
};

// Multiplies the packed blocks into `block`, a rectangle counted from the part's corner.
void multiply_block(Workspace& work, const Plan& plan, const Part& block, int64_t k, Sums sums,
                    bool first, const PartWriter* writer) {
  const Engine& engine = *plan.engine;
  const int64_t lanes = engine.lanes, tile_width = engine.tile_panels * lanes;
  const int64_t panel_count = ceil_div(block.columns, lanes);
  const auto rows_from = [&](Panels a, int64_t row) {
    return a.data + row / lanes * a.stride + row % lanes;
  };
  const auto panels_from = [](Panels b, int64_t panel) {
    return Panels{b.data + panel * b.stride, b.stride};
  };

  TileArgs args = {};
  args.steps = ceil_div(k, engine.depth);
  args.accumulate = !first;
  TileScales scales = {work.segments.data(), int64_t(work.segments.size()), nullptr, {}};
  work.queue.share_among(
      ceil_div(block.rows, engine.tile_rows) * ceil_div(block.columns, tile_width), args.steps);
  for (int64_t row = 0; row < block.rows; row += engine.tile_rows) {
    const int64_t rows = std::min<int64_t>(engine.tile_rows, block.rows - row);
    // Sums that are finished in one go need not leave L1.
    const Sums band = {sums.data + (first && writer ? 0 : row) * sums.stride + block.column,
                       sums.stride};
    args.a = rows_from(work.a.values(), row);
    if (plan.a_scaling == Scaling::kPartialSums) scales.a = rows_from(work.a.scales(), row);
    for (int64_t panel = 0; panel < panel_count; panel += engine.tile_panels) {
      const int64_t panels = std::min<int64_t>(engine.tile_panels, panel_count - panel);
      args.b = panels_from(work.b.values(), panel);
      args.sums = {band.data + panel * lanes, band.stride};
      args.prefetch = work.queue.take();
      if (!plan.scales_sums()) {
        engine.tile[rows - 1][panels - 1](args);
      } else {
        scales.b = panels_from(work.b.scales(), panel);
        engine.scaled_tile[rows - 1][panels - 1](args, scales);
      }
    }
    if (writer) writer->write(band, {row, rows, block.column, block.columns});
  }
}

}  // namespace

void multiply_blocked(const Product& product, const Plan& plan, const Part& part) {
  thread_local Workspace workspace;
  Workspace& work = workspace;
  const PartWriter writer(product, plan, part);
  const Scale a_summed = on_partial_sums(product.a.scale, plan.a_scaling);
  const Scale b_summed = on_partial_sums(product.b.scale, plan.b_scaling);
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
    work.a.pack_a(product, plan, a_span(k0));
    find_segments(a_summed, b_summed, k0, a_span(k0).k, work.segments);
    for (int64_t column = 0; column < part.columns; column += plan.column_step) {
      const Span span = b_span(k0, column);
      work.b.pack_b(product, plan, span);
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
