// The matmul's inner loops, as its drivers see them.
#pragma once

#include "common/types.h"

namespace lowp {

// A matmul operand is a set of rows that run along K, and so is its scale.
struct Scale {
  const float* data;
  int64_t row_stride;  // 0 where one scale covers the dimension, whose block is then kEndless
  int64_t k_stride;
  int64_t row_block;
  int64_t k_block;
};

constexpr int64_t kEndless = int64_t(1) << 62;

// Some rows of an operand over some of K.
struct Span {
  int64_t row, rows, k0, k;
};

// A run of K, up to `end`, over which neither scale changes, and the scales' blocks there. All
// count from the start of a span.
struct Segment {
  int32_t end, a_block, b_block;
};

// Where a scale meets the float32 numbers.
enum class Scaling {
  kResult,       // it does not vary along K
  kPartialSums,  // of each run of K that shares it
  kValues,       // of its own operand, when it changes too often for that
  kValuesOfA,    // b's, when all rows of b share it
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
// `Engine::lanes` rows as [word along K][row]. Rows are padded with zeros, and so is K,
// to a multiple of kStreamPiece at least.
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
  Lines prefetch;  // one line a step, so no more of them than steps
};

// Scales for a tile's partial sums. They are packed like its operands, with a word for each block.
struct TileScales {
  const Segment* segments;
  int64_t segment_count;
  const uint32_t* a;  // or null
  Panels b;
};

// A few rows of `a`, as words, against codes that are read in place.
struct ThinArgs {
  const uint32_t* a;
  int64_t a_stride;
  Block b;
  Sums sums;  // added to
};

// Scales for the dot kernels, which have one for each lane of a register. On values, that is a
// register of floats. On partial sums, it is a register of codes: a lane sums four neighbouring
// products, and the words of `a` are in that order.
struct LaneScales {
  Scaling scaling;
  Scale b;              // contiguous along K, and from the block of the first row and of K's start
  int64_t first_row;    // within that block
  int64_t block_count;  // along K
  const int32_t* windows;  // by [register]: where to load a register of a row's scales from
  const int32_t* picks;    // by [register][lane]: which of those to take
  const float* a;          // by [row][register][lane], or null
  int64_t a_stride;
  // Each register of codes has one scale, at its window, and `a` stays in its own order.
  bool by_registers;
};

// Measured on AVX2, where a permute across the register is slow.
static constexpr bool scales_by_registers(int lanes) { return lanes == 8; }

constexpr int kStreamPiece = 8;

// Scales for a streamed product's partial sums. Segments end at multiples of kStreamPiece, or with
// K.
struct StreamScales {
  const Segment* segments;
  int64_t segment_count;
  Panels a;           // or null
  Scale b;            // from the block of K's start
  int64_t first_row;  // of b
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
constexpr int kMaxTilePanels = 6;

// The kernels that read an operand as it is stored. `dot` and `axpy` go by [rows - 1]. Those of the
// other formats work on `tile_rows` if given more than four, so `a`, its scales and the sums need
// spare rows.
struct Readers {
  void (*pack_along_k)(const Block&, Panels);
  void (*pack_across_k)(const Block&, Panels);  // codes only
  void (*pack_row)(const char* row, DType, int64_t k, uint32_t* words);
  void (*dot[kMaxTileRows])(const ThinArgs&, const LaneScales&);  // b contiguous along K
  void (*axpy[kMaxTileRows])(const ThinArgs&);                    // b contiguous across K
  // By [panels of a - 1], and null where it would not pay.
  void (*stream[2])(const ThinArgs&, const StreamScales&);
};

// The matmul kernels around one multiply-add instruction.
struct Engine {
  int lanes;
  int depth;
  int tile_rows;  // also the most that `dot` and `axpy` take
  int tile_panels;
  Readers own;                                        // HiF8 and floats
  Readers others;                                     // int8, e4m3 and e5m2
  void (*to_quad_order)(uint32_t* words, int64_t k);  // of a packed row; see LaneScales
  // By [rows - 1][panels - 1].
  void (*tile[kMaxTileRows][kMaxTilePanels])(const TileArgs&);
  void (*scaled_tile[kMaxTileRows][kMaxTilePanels])(const TileArgs&, const TileScales&);
  void (*fold_panel)(uint32_t* panel, int64_t words);  // for stream[0]
};

static constexpr const Readers& readers_of(const Engine& engine, DType dtype) {
  return is_other_format(dtype) ? engine.others : engine.own;
}

}  // namespace lowp
