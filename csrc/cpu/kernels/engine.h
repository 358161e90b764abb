// The matmul's inner loops, as its drivers see them.
#pragma once

#include "cpu/kernels/types.h"

namespace lowp {

// A matmul operand is a set of rows that run along K, and so is its scale.
struct Scale {
  const float* data;   // null means 1
  int64_t row_stride;  // 0 where one scale covers the dimension
  int64_t k_stride;
  int64_t row_block;
  int64_t k_block;
};

// Rows that are contiguous in one direction and `stride` elements apart in the other.
struct Block {
  const char* data;
  DType dtype;
  int64_t stride;
  int64_t rows;
  int64_t k;
};

// Packed rows. A word holds `Engine::depth` consecutive values of one row, and a panel holds
// `Engine::lanes` rows as [word along K][row]. Rows and K are padded with zeros: by
// `pack_along_k`, K is padded to a whole register of codes.
struct Panels {
  uint32_t* data;
  int64_t stride;  // words from one panel to the next
};

// Float32 sums, with rows padded to whole cache lines.
struct Sums {
  float* data;
  int64_t stride;
};

// `runs` runs of `length` cache lines, whose starts are `stride` bytes apart.
struct Lines {
  const char* start;
  int64_t stride;
  int64_t runs;
  int64_t length;
};

struct TileArgs {
  const uint32_t* a;  // the tile's first row within its panel
  Panels b;
  int64_t steps;  // words along K
  Sums sums;
  bool accumulate;
  const float* a_scales;  // both or neither: they multiply this call's partial sums
  const float* b_scales;
  Lines prefetch;  // one line a step, so no more of them than steps
};

// A few rows of `a`, as words in their natural order, against codes that are read in place.
struct ThinArgs {
  const uint32_t* a;
  int64_t a_stride;
  Block b;
  Sums sums;  // added to
  // For `dot` only, and optional: [segment of K][row of b], laid out like `sums`.
  const float* b_scales;
  int64_t segment;
  int64_t read_ahead;  // not for `axpy`: bytes from the codes being read to those being prefetched
};

struct Epilogue {
  const float* row_scales;
  const float* column_scales;  // this and `bias` are padded like the sums
  const float* bias;
  char* out;
  DType out_dtype;
  int64_t out_stride;
};

constexpr int kMaxTileRows = 8;
constexpr int kMaxTilePanels = 3;
constexpr int kMaxAxpyRows = 4;

// The matmul kernels around one multiply-add instruction.
struct Engine {
  int lanes;
  int depth;
  int tile_rows;  // also the most that `dot` takes
  int tile_panels;
  void (*pack_along_k)(const Block&, Panels);
  void (*pack_across_k)(const Block&, Panels);  // codes only
  void (*pack_row)(const char* row, DType, int64_t k, uint32_t* words);
  void (*tile[kMaxTileRows][kMaxTilePanels])(const TileArgs&);  // by [rows - 1][panels - 1]
  void (*dot[kMaxTileRows])(const ThinArgs&);                   // b contiguous along K
  void (*axpy[kMaxAxpyRows])(const ThinArgs&);                  // b contiguous across K
  void (*stream[2])(const ThinArgs&);  // by [panels of a - 1]; null where it would not pay
};

}  // namespace lowp
