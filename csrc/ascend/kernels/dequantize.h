// dequantize: codes times their scales, in float32, rounded once.
//
// Tiles go to the cores in turn. In UB a tile is row-major, beside one scale for each of its rows
// or columns. No Cast leads from HiF8 to bfloat16, and the scale needs float32 anyway.
#pragma once

#include "ascend/kernels/tiles.h"

namespace lowp::ascend {

// The inner loop runs along what shares a scale: a row, or a register's worth of columns.
template <class T, bool kPerColumn>
__simd_vf__ inline void dequantize_lanes(__ubuf__ T* out, __ubuf__ uint8_t* codes,
                                         __ubuf__ float* scales, uint16_t rows, uint32_t columns,
                                         uint32_t pitch) {
  const uint16_t outer = kPerColumn ? registers_for(columns) : rows;
  const uint16_t inner = kPerColumn ? rows : registers_for(columns);
  const uint32_t outer_step = kPerColumn ? kLanes : pitch, inner_step = kPerColumn ? pitch : kLanes;
  Floats scale, value;
  Reg::MaskReg mask;
  for (uint16_t i = 0; i < outer; ++i) {
    load_scales<kPerColumn>(scale, scales, i);
    uint32_t left = columns - (kPerColumn ? i * kLanes : 0);
    if constexpr (kPerColumn) mask = Reg::UpdateMask<float>(left);
    for (uint16_t j = 0; j < inner; ++j) {
      if constexpr (!kPerColumn) mask = Reg::UpdateMask<float>(left);
      load_floats(value, codes + i * outer_step + j * inner_step, mask);
      Reg::Mul(value, value, scale, mask);
      store_floats(out + i * outer_step + j * inner_step, value, mask);
    }
  }
}

template <class T>
__aicore__ inline void run_dequantize(const DequantizeArguments& args) {
  KeepInfAndNan mode;
  AscendC::TPipe pipe;
  Reader<uint8_t> input(pipe, kCodecTileBytes / sizeof(T));
  Reader<float> scale_input(pipe, kTileScales);
  Writer<T> output(pipe, kCodecTileBytes / sizeof(T));

  const TileGrid grid(args.tiling);
  for (int64_t i = AscendC::GetBlockIdx(); i < grid.count(); i += AscendC::GetBlockNum()) {
    Tile tile, scale_tile;
    grid.find(i, tile, scale_tile);
    LocalTensor<float> scales = read_scales(scale_input, args.scale, scale_tile);
    LocalTensor<uint8_t> codes = input.read(args.codes, tile);
    LocalTensor<T> out = output.acquire();
    if (args.tiling.per_column) {
      asc_vf_call<dequantize_lanes<T, true>>(pointer(out), pointer(codes), pointer(scales),
                                             tile.rows, tile.columns, tile.pitch());
    } else {
      asc_vf_call<dequantize_lanes<T, false>>(pointer(out), pointer(codes), pointer(scales),
                                              tile.rows, tile.columns, tile.pitch());
    }
    input.release(codes);
    scale_input.release(scales);
    output.write(out, args.out, tile);
  }
}

}  // namespace lowp::ascend
