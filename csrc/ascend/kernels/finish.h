// The second half of a matmul: sums * row scale * column scale + bias, rounded once.
//
// The cube's own output scaling keeps 10 bits of a scale, so the vector cores do it in float32.
// Row-major tiles go to the cores in turn, and none crosses a group. Padding rows and empty groups
// become zeros without a read of their sums, which nothing wrote, or of their scales.
#pragma once

#include "ascend/kernels/groups.h"
#include "ascend/kernels/tiles.h"

namespace lowp::ascend {

template <class T>
__simd_vf__ inline void finish_lanes(__ubuf__ T* out, __ubuf__ float* sums,
                                     __ubuf__ float* row_scales, __ubuf__ float* column_scales,
                                     __ubuf__ float* biases, uint16_t rows, uint32_t columns,
                                     uint32_t pitch) {
  const uint16_t registers = registers_for(columns);
  Floats row_scale, column_scale, bias, value;
  for (uint16_t i = 0; i < registers; ++i) {
    Reg::MaskReg mask = Reg::UpdateMask<float>(columns);
    load_scales<true>(column_scale, column_scales, i);
    load_scales<true>(bias, biases, i);
    for (uint16_t row = 0; row < rows; ++row) {
      load_scales<false>(row_scale, row_scales, row);
      Reg::LoadAlign(value, sums + row * pitch + i * kLanes);
      Reg::Mul(value, value, row_scale, mask);
      Reg::MulDstAdd(value, column_scale, bias, mask);
      store_floats(out + row * pitch + i * kLanes, value, mask);
    }
  }
}

template <class T>
class Finisher {
 public:
  __aicore__ inline Finisher(AscendC::TPipe& pipe, const FinishArguments& args)
      : args_(args),
        dealer_(args.tile_rows, args.tile_columns, args.columns),
        sums_(pipe, kFinishTileElements),
        row_scales_(pipe, kTileScales),
        column_scales_(pipe, kTileScales),
        biases_(pipe, kTileScales),
        output_(pipe, kFinishTileElements) {}

  __aicore__ inline void finish(int64_t group, const Span& group_rows, bool is_blank) {
    const bool has_sums = !is_blank && args_.sums.address != 0;
    Span rows, columns;
    while (dealer_.next(group_rows, rows, columns)) {
      const Tile tile = tile_of(args_.sums, group, rows, columns);
      LocalTensor<float> row_scale =
          read(row_scales_, args_.row_scale, group, rows, has_sums, 1.0f);
      LocalTensor<float> column_scale =
          read(column_scales_, args_.column_scale, group, columns, has_sums, 1.0f);
      LocalTensor<float> bias = read(biases_, args_.bias, group, columns, !is_blank, 0.0f);
      LocalTensor<float> sums =
          has_sums ? sums_.read(args_.sums.address, tile) : sums_.constant(0.0f, tile);
      LocalTensor<T> out = output_.acquire();
      asc_vf_call<finish_lanes<T>>(pointer(out), pointer(sums), pointer(row_scale),
                                   pointer(column_scale), pointer(bias), tile.rows, tile.columns,
                                   tile.pitch());
      sums_.release(sums);
      biases_.release(bias);
      column_scales_.release(column_scale);
      row_scales_.release(row_scale);
      output_.write(out, args_.out.address, tile_of(args_.out, group, rows, columns));
    }
  }

 private:
  __aicore__ static inline Tile tile_of(const Matrices& matrices, int64_t group, const Span& rows,
                                        const Span& columns) {
    return {group * matrices.group_stride + rows.begin * matrices.pitch + columns.begin,
            matrices.pitch, static_cast<uint16_t>(rows.size()),
            static_cast<uint32_t>(columns.size())};
  }

  __aicore__ static inline LocalTensor<float> read(Reader<float>& reader, const Vectors& vectors,
                                                   int64_t group, const Span& span, bool is_wanted,
                                                   float neutral) {
    const Tile run = run_of(group * vectors.group_stride + span.begin * vectors.step, span.size());
    if (!is_wanted || vectors.address == 0) return reader.constant(neutral, run);
    if (vectors.step != 0) return reader.read(vectors.address, run);
    return reader.constant(global<float>(vectors.address, run.offset).GetValue(0), run);
  }

  const FinishArguments& args_;
  TileDealer dealer_;
  Reader<float> sums_, row_scales_, column_scales_, biases_;
  Writer<T> output_;
};

template <class T>
__aicore__ inline void run_finish(const FinishArguments& args) {
  KeepInfAndNan mode;
  AscendC::TPipe pipe;
  Finisher<T> finisher(pipe, args);

  GroupCursor cursor(args.groups);
  const Span all_rows = {0, args.rows};
  for (int64_t group = 0; group < args.groups.last - args.groups.first; ++group) {
    const Span span = cursor.next();
    if (args.groups.split_depth) {
      finisher.finish(group, all_rows, span.size() == 0);
    } else {
      finisher.finish(group, span.within(args.rows), false);
    }
  }
  if (!args.groups.split_depth) finisher.finish(0, cursor.rest().within(args.rows), true);
}

}  // namespace lowp::ascend
