// The first half of a matmul: unscaled float32 sums, on the cube cores.
//
// Every core walks the group list and takes its turns among the tiles, of up to 256 x 256, none of
// which crosses a group. A tile stays in L0C for the whole of its K. Operands are read in place,
// row-major or transposed, and padding rows are never read.
#pragma once

#include "ascend/kernels/groups.h"

#define ASCENDC_CUBE_ONLY
#include "lib/matmul_intf.h"

namespace lowp::ascend {

// The last argument turns on unit flags, with which a tile leaves L0C while the cube still works.
constexpr MatmulConfig kCubeConfig = GetMDLConfig(false, false, 0, false, false, false, true);

template <class T, bool kTransposed = false>
using GlobalMatrix = AscendC::MatmulType<AscendC::TPosition::GM, CubeFormat::ND, T, kTransposed>;

// The library takes the operands' pitches as the sizes of the whole matrices.
template <bool kTransposeA, bool kTransposeB>
__aicore__ inline void describe(AscendC::tiling::TCubeTiling& cube, const MultiplyArguments& args) {
  cube.usedCoreNum = AscendC::GetBlockNum();
  cube.M = kTransposeA ? args.a.pitch : args.rows;
  cube.Ka = kTransposeA ? args.depth : args.a.pitch;
  cube.N = kTransposeB ? args.columns : args.b.pitch;
  cube.Kb = kTransposeB ? args.b.pitch : args.depth;
  cube.singleCoreM = smaller(args.tiling.tile_rows, args.rows);
  cube.singleCoreN = smaller(args.tiling.tile_columns, args.columns);
  cube.singleCoreK = args.depth;
  cube.baseM = args.tiling.tile_rows;
  cube.baseN = args.tiling.tile_columns;
  cube.baseK = args.tiling.block_depth;
  cube.stepM = cube.stepN = 1;
  cube.stepKa = cube.stepKb = args.tiling.steps;
  cube.depthA1 = cube.depthB1 = 2 * args.tiling.steps;
  cube.dbL0A = cube.dbL0B = 2;
  cube.dbL0C = 1;
}

template <class T, bool kTransposed>
__aicore__ inline AscendC::GlobalTensor<T> corner(const Matrices& matrices, int64_t group,
                                                  int64_t row, int64_t column) {
  const int64_t offset =
      kTransposed ? column * matrices.pitch + row : row * matrices.pitch + column;
  return global<T>(matrices.address, group * matrices.group_stride + offset);
}

template <class T, bool kTransposeA, bool kTransposeB>
__aicore__ inline void run_multiply(const MultiplyArguments& args) {
  KeepInfAndNan mode;
  AscendC::TPipe pipe;
  AscendC::tiling::TCubeTiling tiling = {};
  describe<kTransposeA, kTransposeB>(tiling, args);
  AscendC::MatmulImpl<GlobalMatrix<T, kTransposeA>, GlobalMatrix<T, kTransposeB>,
                      GlobalMatrix<float>, GlobalMatrix<float>, kCubeConfig>
      cube;
  cube.SetSubBlockIdx(0);
  cube.Init(&tiling, &pipe);
  cube.SetOrgShape(tiling.M, tiling.N, tiling.Ka, tiling.Kb, args.sums.pitch);

  GroupCursor cursor(args.groups);
  TileDealer dealer(args.tiling.tile_rows, args.tiling.tile_columns, args.columns);
  const bool split_depth = args.groups.split_depth;
  for (int64_t group = 0; group < args.groups.last - args.groups.first; ++group) {
    const Span span = cursor.next();
    const Span group_rows = split_depth ? Span{0, args.rows} : span.within(args.rows);
    const Span depth = split_depth ? span.within(args.depth) : Span{0, args.depth};
    if (depth.size() == 0) continue;
    // Launches on a stream run in order and a tile has one owner, so the atomic add is repeatable.
    const uint8_t atomic_add = split_depth ? span.begin < 0 : args.accumulate;
    Span rows, columns;
    while (dealer.next(group_rows, rows, columns)) {
      cube.SetSingleShape(rows.size(), columns.size(), depth.size());
      cube.SetTensorA(corner<T, kTransposeA>(args.a, group, rows.begin, depth.begin), kTransposeA);
      cube.SetTensorB(corner<T, kTransposeB>(args.b, group, depth.begin, columns.begin),
                      kTransposeB);
      cube.IterateAll(corner<float, false>(args.sums, group, rows.begin, columns.begin),
                      atomic_add);
    }
  }
  cube.End();  // once: it also undoes the mode that Init set for unit flags
}

}  // namespace lowp::ascend
