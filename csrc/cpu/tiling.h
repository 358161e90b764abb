// Cuts a tensor of any rank, strides and block shape into 2-D tiles for the codec.
//
// Dimensions are merged wherever memory and blocks allow, so a contiguous tensor with a scale per
// tensor, row, group or expert is one long line. The result and the scale are contiguous. Tiles
// follow the input's order in memory, since scattered reads cost far more than scattered writes.
#pragma once

#include "cpu/memory.h"

namespace lowp {

// Where a tile lies in one tensor, in elements.
struct Window {
  int64_t offset, row_stride, column_stride;
};

struct Tile {
  Line down, across;
  Window in, out, scale;
};

inline int64_t count_runs(const Line& line) {
  return 1 + ceil_div(line.size - line.first_run, line.run);
}

// What a pass does with each tile.
struct Work {
  bool finds_maxima;  // tiles then hold whole blocks, where those fit in the cache
  int64_t out_size;   // the bytes that it writes for each element
};

class Tiling {
 public:
  // Covers `x` up to `valid_rows` of dimension 0, which must leave something. `scale_sizes` has the
  // rank of `x`, or is empty for a single scale.
  Tiling(const Tensor& x, const Sizes& scale_sizes, int64_t valid_rows, Work work);

  int64_t count() const { return count_; }
  bool holds_whole_blocks() const { return whole_blocks_; }
  Tile tile(int64_t index) const;

  // From an element to the one that the walk reaches about `elements` later.
  struct Step {
    int64_t rows, columns;
  };
  Step step(int64_t elements) const;
  Step step_of_a_tile() const { return step(tile_rows_ * tile_columns_); }

 private:
  struct Axis {
    int64_t size, block, stride;
    int64_t out_stride = 1, scale_stride = 1;
  };

  void merge_axes(const Tensor& x, const Sizes& scale_sizes, int64_t valid_rows);
  void follow_memory();
  void choose_tile_shape(int64_t in_size, Work work);
  bool walks_down() const { return tile_rows_ > 1; }

  std::vector<Axis> axes_;  // the columns, the rows, and then any others
  int64_t tile_rows_ = 0, tile_columns_ = 0, count_ = 0;
  bool whole_blocks_ = false;
};

}  // namespace lowp
