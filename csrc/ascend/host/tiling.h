// How each kernel's work is cut into tiles and shared among the cores. Plain arithmetic.
#pragma once

#include "ascend/arguments.h"

namespace lowp::ascend {

// A contiguous [outer, length, inner] tensor whose blocks run along the middle dimension.
struct Blocks {
  int64_t outer, length, inner;
};

struct CodecPlan {
  Tiling tiling;
  int64_t strips;        // sets of tiles that share their scales
  int64_t strip_length;  // 1 when a tile holds whole blocks
};

struct AmaxParts {
  int64_t count, tiles_each;
};

struct TileShape {
  int32_t rows, columns;
};

int32_t size_of(DType dtype);
int64_t tile_count(TileShape tile, int64_t rows, int64_t columns);

// Sizes are at least 1 throughout.
CodecPlan plan_codec(Blocks blocks, DType floats, int64_t cores);
AmaxParts plan_amax_parts(const CodecPlan& plan, int64_t cores);
// These take the typical shape of one group's result.
CubeTiling plan_multiply(int64_t groups, int64_t rows, int64_t columns, int64_t depth,
                         DType operands, int64_t cores);
TileShape plan_finish(int64_t groups, int64_t rows, int64_t columns, int64_t cores);

}  // namespace lowp::ascend
