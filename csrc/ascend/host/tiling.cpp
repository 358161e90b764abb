#include "ascend/host/tiling.h"

#include <algorithm>

namespace lowp::ascend {
namespace {

// Below these sizes, starting a transfer takes longer than the transfer.
constexpr int64_t kSmallestTile = 4096;
constexpr int64_t kNarrowestTile = 128;

constexpr int32_t kLargestCubeSide = 256;  // a square of float32 sums that fills L0C
constexpr int32_t kCubeStep = 32;          // an 8-bit fractal, whichever way it is transposed
constexpr int32_t kNarrowestCubeSide = 64;
constexpr int32_t kL0Bytes = 64 << 10;
// For HiF8 the library sets aside 8 bytes a column for output scales, used or not.
constexpr int32_t kL1Bytes = (512 << 10) - 8 * kLargestCubeSide;
constexpr int32_t kMostCubeSteps = 4;  // longer runs only delay the first product

int64_t ceil_div(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }
int64_t round_up(int64_t size, int64_t step) { return ceil_div(size, step) * step; }
int64_t pitch_of(int64_t columns) { return round_up(columns, kPitchStep); }

// Small tensors get small tiles: two for each core, so that transfers overlap the arithmetic.
int64_t wanted_elements(int64_t elements, int64_t capacity, int64_t cores) {
  return std::clamp(round_up(elements / (2 * cores), kLanes), kSmallestTile, capacity);
}

TileShape filled_with_rows(int64_t columns, int64_t rows, int64_t wanted) {
  const int64_t most = std::min<int64_t>(rows, kTileScales);
  return {int32_t(std::clamp<int64_t>(wanted / pitch_of(columns), 1, most)), int32_t(columns)};
}

TileShape tile_by_rows(int64_t rows, int64_t columns, int64_t wanted, int64_t capacity) {
  return filled_with_rows(columns <= capacity ? columns : wanted, rows, wanted);
}

TileShape tile_by_columns(int64_t rows, int64_t columns, int64_t wanted, int64_t capacity) {
  if (rows > capacity / pitch_of(std::min(columns, kNarrowestTile))) {
    return filled_with_rows(std::min(columns, 2 * kNarrowestTile), rows, wanted);
  }
  const int64_t width = wanted / rows / kLanes * kLanes;
  return {int32_t(rows),
          int32_t(std::min(columns, std::clamp<int64_t>(width, kNarrowestTile, kTileScales)))};
}

int32_t cube_side(int64_t size) {
  int32_t side = kCubeStep;
  while (side < size && side < kLargestCubeSide) side *= 2;
  return side;
}

}  // namespace

int32_t size_of(DType dtype) {
  return dtype == DType::kFloat32 ? 4 : dtype == DType::kCodes ? 1 : 2;
}

int64_t tile_count(TileShape tile, int64_t rows, int64_t columns) {
  return ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns);
}

CodecPlan plan_codec(Blocks blocks, DType floats, int64_t cores) {
  const auto [outer, length, inner] = blocks;
  const int64_t capacity = kCodecTileBytes / size_of(floats);
  const int64_t wanted = wanted_elements(outer * length * inner, capacity, cores);
  if (inner == 1) {
    const TileShape tile = tile_by_rows(outer, length, wanted, capacity);
    return {{1, outer, length, tile.rows, tile.columns, false},
            ceil_div(outer, tile.rows),
            ceil_div(length, tile.columns)};
  }
  const TileShape tile = tile_by_columns(length, inner, wanted, capacity);
  return {{outer, length, inner, tile.rows, tile.columns, true},
          outer * ceil_div(inner, tile.columns),
          ceil_div(length, tile.rows)};
}

AmaxParts plan_amax_parts(const CodecPlan& plan, int64_t cores) {
  const int64_t tiles_each = ceil_div(plan.strip_length, std::max<int64_t>(1, cores / plan.strips));
  return {ceil_div(plan.strip_length, tiles_each), tiles_each};
}

CubeTiling plan_multiply(int64_t groups, int64_t rows, int64_t columns, int64_t depth,
                         DType operands, int64_t cores) {
  // The largest tile that leaves no more than half the cores idle reads the operands least often.
  TileShape tile = {cube_side(rows), cube_side(columns)};
  while (2 * groups * tile_count(tile, rows, columns) <= cores) {
    int32_t& longer = tile.rows >= tile.columns ? tile.rows : tile.columns;
    if (longer <= kNarrowestCubeSide) break;
    longer /= 2;
  }
  // L0A, L0B and L1 are each double-buffered.
  const int32_t size = size_of(operands);
  const int32_t deepest = kL0Bytes / 2 / size / std::max(tile.rows, tile.columns);
  const int32_t block_depth = std::min<int64_t>(deepest, round_up(depth, kCubeStep));
  const int32_t room = kL1Bytes / 2 / size / (tile.rows + tile.columns) / block_depth;
  const int32_t steps = std::min<int64_t>({room, kMostCubeSteps, ceil_div(depth, block_depth)});
  return {tile.rows, tile.columns, block_depth, steps};
}

TileShape plan_finish(int64_t groups, int64_t rows, int64_t columns, int64_t cores) {
  const int64_t wanted = wanted_elements(groups * rows * columns, kFinishTileElements, cores);
  return filled_with_rows(std::min(columns, 4 * kNarrowestTile), kTileScales, wanted);
}

}  // namespace lowp::ascend
