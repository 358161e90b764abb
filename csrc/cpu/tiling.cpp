#include "cpu/tiling.h"

#include <algorithm>
#include <numeric>

namespace lowp {
namespace {

constexpr int64_t kTileElements = 32768;
// A tile that is read twice should stay in the first cache, and must stay in the second, as must
// a result that waits to be transposed.
constexpr int64_t kRereadBytes = 32 << 10;
constexpr int64_t kCachedBytes = 256 << 10;
// Rows that share scales are taken several at a time, to share the work on those.
constexpr int64_t kTallRows = 8;
constexpr int64_t kTallColumns = 4096;
// The bytes that a transposed tile adds to each row of the result. Parts of lines are slow.
constexpr int64_t kAlignedPiece = 128;
constexpr int64_t kUnalignedPiece = 512;

}  // namespace

Tiling::Tiling(const Tensor& x, const Sizes& scale_sizes, int64_t valid_rows, Work work) {
  merge_axes(x, scale_sizes, valid_rows);
  follow_memory();
  choose_tile_shape(size_of(x.dtype), work);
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
  for (Axis& axis : axes_) axis.block = std::min(axis.block, axis.size);
  while (axes_.size() < 2) axes_.push_back({1, 1, 1});
}

// The densest axis becomes the columns. If that moves it, the result is contiguous down the rows.
void Tiling::follow_memory() {
  auto densest = axes_.begin();
  for (auto axis = axes_.begin(); axis != axes_.end(); ++axis) {
    if (axis->size > 1 && axis->stride > 0 && axis->stride < densest->stride) densest = axis;
  }
  std::rotate(axes_.begin(), densest, densest + 1);
}

void Tiling::choose_tile_shape(int64_t in_size, Work work) {
  const Axis &columns = axes_[0], &rows = axes_[1];
  int64_t height = rows.block > 1 ? kTallRows : 1, least = kTileElements, most = kTileElements;
  if (work.out_size && columns.out_stride != 1) {
    const bool aligned = columns.out_stride * work.out_size % kCacheLine == 0;
    height = (aligned ? kAlignedPiece : kUnalignedPiece) / work.out_size;
    most = kCachedBytes / work.out_size;
  }
  height = std::min(height, rows.size);

  const int64_t block_height = std::min(rows.size, round_up(height, rows.block));
  const int64_t block_width = std::min(columns.size, std::max(columns.block, kShortRow));
  const auto spans = [](const Axis& axis) { return axis.block > 1; };
  whole_blocks_ = work.finds_maxima && block_height * block_width * in_size <= kCachedBytes &&
                  std::none_of(axes_.begin() + 2, axes_.end(), spans);
  if (whole_blocks_) {
    height = block_height, most = kCachedBytes / in_size;
    if (work.out_size) least = kRereadBytes / in_size;
  }

  // Tiles of even widths, cut between blocks if they must be, and between cache lines if they can.
  const int64_t width =
      height == 1 ? least : std::min(std::max(kTallColumns, least / height), most / height);
  const int64_t block = whole_blocks_ ? columns.block : 1, both = std::lcm(block, kCacheLine);
  const int64_t even = ceil_div(columns.size, ceil_div(columns.size, width));
  tile_columns_ = std::min(columns.size, round_up(even, both <= width ? both : block));
  tile_rows_ = std::min(rows.size, height * std::max<int64_t>(1, least / (height * tile_columns_)));
}

Tiling::Step Tiling::step(int64_t elements) const {
  if (!walks_down() && tile_columns_ < axes_[0].size) return {0, elements};
  if (tile_rows_ == axes_[1].size) return {0, tile_columns_};
  return {ceil_div(elements, tile_columns_), 0};
}

Tile Tiling::tile(int64_t index) const {
  const Axis &columns = axes_[0], &rows = axes_[1];
  Tile tile = {{},
               {},
               {0, rows.stride, columns.stride},
               {0, rows.out_stride, columns.out_stride},
               {0, rows.scale_stride, columns.scale_stride}};
  const auto next = [&](const Axis& axis, int64_t step) {
    const int64_t count = ceil_div(axis.size, step), at = index % count * step;
    index /= count;
    tile.in.offset += at * axis.stride;
    tile.out.offset += at * axis.out_stride;
    tile.scale.offset += at / axis.block * axis.scale_stride;
    const int64_t size = std::min(step, axis.size - at);
    return Line{size, std::min(size, axis.block - at % axis.block), axis.block};
  };
  if (walks_down()) tile.down = next(rows, tile_rows_);
  tile.across = next(columns, tile_columns_);
  if (!walks_down()) tile.down = next(rows, tile_rows_);
  for (size_t i = 2; i < axes_.size(); ++i) next(axes_[i], 1);
  return tile;
}

}  // namespace lowp
