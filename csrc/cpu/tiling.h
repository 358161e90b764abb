// Cuts a tensor of any rank, strides and block shape into 2-D tiles for the codec.
//
// Dimensions are merged wherever memory and blocks allow, so a contiguous tensor with a scale per
// tensor, row, group or expert is one long line. The result and the scale are contiguous.
#pragma once

#include "cpu/memory.h"

namespace lowp {

struct Tile {
  Strided source;
  int64_t rows;
  Line line;  // the same for each row
  int64_t out_offset;
  int64_t out_stride;

  int64_t first_row;
  int64_t row_block;
  int64_t scale_offset;
  int64_t scale_stride;

  const char* row_data(int64_t row) const {
    return source.data + row * source.row_stride * size_of(source.dtype);
  }
  int64_t out_index(int64_t row) const { return out_offset + row * out_stride; }
  int64_t scale_index(int64_t row) const {
    return scale_offset + (first_row + row) / row_block * scale_stride;
  }
  int64_t scales_per_row() const { return 1 + ceil_div(line.size - line.first_run, line.run); }
};

class Tiling {
 public:
  // Covers `x` up to `valid_rows` of dimension 0, which must leave something. `scale_sizes` has the
  // rank of `x`, or is empty for a single scale.
  Tiling(const Tensor& x, const Sizes& scale_sizes, int64_t valid_rows);

  int64_t count() const { return count_; }
  // Whether no block reaches beyond one row of one tile.
  bool blocks_lie_in_rows() const;
  // The tile's rows are contiguous: strided ones are staged until this thread's next call.
  Tile tile(int64_t index) const;

 private:
  struct Axis {
    int64_t size, block, stride;
    int64_t out_stride = 0, scale_stride = 0;
  };

  void merge_axes(const Tensor& x, const Sizes& scale_sizes, int64_t valid_rows);
  void choose_tile_shape();

  const char* data_;
  DType dtype_;
  std::vector<Axis> axes_;  // innermost first; at least the columns and the rows
  int64_t tile_rows_ = 0, tile_columns_ = 0, count_ = 0;
};

}  // namespace lowp
