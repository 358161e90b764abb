#include "cpu/tiling.h"

#include <algorithm>

namespace lowp {
namespace {

constexpr int64_t kTileElements = 32768;
constexpr int64_t kTransposedColumns = 128;
// Where blocks span rows, a tall tile spreads the cost of merging its maxima.
constexpr int64_t kTallRows = 128, kTallColumns = 4096;

}  // namespace

Tiling::Tiling(const Tensor& x, const Sizes& scale_sizes, int64_t valid_rows)
    : data_(x.data), dtype_(x.dtype) {
  merge_axes(x, scale_sizes, valid_rows);
  choose_tile_shape();
  count_ = ceil_div(axes_[0].size, tile_columns_) * ceil_div(axes_[1].size, tile_rows_);
  for (size_t i = 2; i < axes_.size(); ++i) count_ *= axes_[i].size;
}

void Tiling::merge_axes(const Tensor& x, const Sizes& scale_sizes, int64_t valid_rows) {
  axes_.reserve(x.sizes.size() + 2);
  int64_t out_stride = 1, scale_stride = 1;
  for (int64_t dim = int64_t(x.sizes.size()) - 1; dim >= 0; --dim) {
    const int64_t blocks = scale_sizes.empty() ? 1 : scale_sizes[dim];
    const int64_t size = dim == 0 ? valid_rows : x.sizes[dim];
    const Axis outer = {size, x.sizes[dim] / blocks, x.strides[dim], out_stride, scale_stride};
    out_stride *= size;
    scale_stride *= blocks;
    if (size == 1) continue;
    Axis* inner = axes_.empty() ? nullptr : &axes_.back();
    if (inner && outer.stride == inner->size * inner->stride &&
        (outer.block == 1 || inner->block == inner->size)) {
      inner->block *= outer.block;
      inner->size *= outer.size;
    } else {
      axes_.push_back(outer);
    }
  }
  while (axes_.size() < 2) axes_.push_back({1, 1, 1});
}

void Tiling::choose_tile_shape() {
  const Axis &columns = axes_[0], &rows = axes_[1];
  const bool staged = columns.stride != 1;
  const bool transposed = staged && rows.size > 1 && rows.stride < columns.stride;
  const bool tall = !staged && rows.block > 1;
  int64_t width = transposed ? kTransposedColumns : tall ? kTallColumns : kTileElements;
  if (columns.block <= width) width -= width % columns.block;
  tile_columns_ = std::min(width, columns.size);
  tile_rows_ = std::max(kTileElements / tile_columns_, tall ? std::min(rows.block, kTallRows) : 1);
}

bool Tiling::blocks_lie_in_rows() const {
  const auto spans = [](const Axis& axis) { return axis.block > 1; };
  return std::none_of(axes_.begin() + 1, axes_.end(), spans) &&
         (tile_columns_ == axes_[0].size || tile_columns_ % axes_[0].block == 0);
}

Tile Tiling::tile(int64_t index) const {
  const Axis &columns = axes_[0], &rows = axes_[1];
  const auto next = [&index](int64_t size, int64_t step) {
    const int64_t count = ceil_div(size, step), at = index % count * step;
    index /= count;
    return at;
  };
  const int64_t column = next(columns.size, tile_columns_);
  const int64_t row = next(rows.size, tile_rows_);
  int64_t offset = row * rows.stride + column * columns.stride;

  Tile tile;
  tile.rows = std::min(tile_rows_, rows.size - row);
  const int64_t width = std::min(tile_columns_, columns.size - column);
  tile.line = {width, std::min(width, columns.block - column % columns.block), columns.block};
  tile.out_offset = row * rows.out_stride + column;
  tile.out_stride = rows.out_stride;
  tile.first_row = row;
  tile.row_block = rows.block;
  tile.scale_offset = column / columns.block;
  tile.scale_stride = rows.scale_stride;
  for (size_t i = 2; i < axes_.size(); ++i) {
    const Axis& axis = axes_[i];
    const int64_t at = next(axis.size, 1);
    offset += at * axis.stride;
    tile.out_offset += at * axis.out_stride;
    tile.scale_offset += at / axis.block * axis.scale_stride;
  }
  const Strided source = {data_ + offset * size_of(dtype_), dtype_, rows.stride, columns.stride};
  tile.source = with_contiguous_rows(source, tile.rows, width);
  return tile;
}

}  // namespace lowp
