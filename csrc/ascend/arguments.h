// What the host passes to each kernel. A kernel takes plain structs of basic types, and no others.
#pragma once

#include <cstdint>

namespace lowp::ascend {

using Address = uint64_t;  // in global memory; 0 is an absent tensor

enum class DType : int32_t { kFloat32, kBFloat16, kFloat16, kCodes };

constexpr int32_t kLanes = 64;      // the floats in a vector register
constexpr int32_t kPitchStep = 32;  // so that a tile's rows start on 32 bytes, in every type
// The 248 KiB of UB hold two tiles of floats, two of codes and five lists of scales.
constexpr int32_t kCodecTileBytes = 64 << 10;
constexpr int32_t kFinishTileElements = 8 << 10;
constexpr int32_t kTileScales = 1024;

// A contiguous stack of row-major matrices, with a scale for each row or each column, cut in tiles.
struct Tiling {
  int64_t matrices, rows, columns;
  int32_t tile_rows, tile_columns;
  bool per_column;
};

// Rows of the tensor from the index at `count` on read as zeros.
struct ValidRows {
  Address count;  // one int64
  int64_t rows, row_elements;
};

struct AmaxArguments {
  Address x, out;
  ValidRows valid;
  Tiling tiling;
  int64_t parts, tiles_per_part;  // a block is reduced in parts, each with a result of its own
  float inverse_target;           // unless 0, the results are scales
};

struct QuantizeArguments {
  Address x, codes, scale;
  ValidRows valid;
  Tiling tiling;
  float inverse_target;
  bool hybrid;
};

struct EncodeArguments {
  Address x, scale, codes;
  ValidRows valid;
  Tiling tiling;
  bool hybrid, saturate;
};

struct DequantizeArguments {
  Address codes, scale, out;
  Tiling tiling;
};

// The groups that a launch serves. A dense product is one group of rows, with no list.
struct Groups {
  Address list;  // int64 ends or counts
  bool counts;
  bool split_depth;     // they split K, and each has a result; otherwise they split the rows
  int64_t first, last;  // a half-open range of the list
  int64_t extent;       // the whole length of the split dimension
  int64_t origin;       // where this launch's window of that dimension starts
};

// Row-major matrices, one for each group from `Groups::first` on. Strides count elements.
struct Matrices {
  Address address;
  int64_t group_stride, pitch;
};

// Floats, one list for each group. A step is 1, or 0 for one value throughout.
struct Vectors {
  Address address;
  int64_t group_stride, step;
};

// A tile of the result stays in L0C, while K passes through L1 in runs of `steps` L0 blocks.
struct CubeTiling {
  int32_t tile_rows, tile_columns, block_depth, steps;
};

struct MultiplyArguments {
  Matrices a, b, sums;
  int64_t rows, columns, depth;
  Groups groups;
  bool accumulate;  // for groups of rows: an earlier launch began these sums
  CubeTiling tiling;
};

struct FinishArguments {
  Matrices sums, out;  // absent sums are zeros
  Vectors row_scale, column_scale, bias;
  int64_t rows, columns;
  Groups groups;
  int32_t tile_rows, tile_columns;
};

}  // namespace lowp::ascend
