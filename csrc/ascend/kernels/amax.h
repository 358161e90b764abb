// amax: the largest magnitude of each row or column, and the scale that it gives.
//
// A core takes a part of a strip, folds its tiles into one list of maxima in UB, and writes that
// list once. The host reduces the parts' results with a second launch, so cores never meet.
// Magnitudes are compared as integers, in whose order NaN beats Inf.
#pragma once

#include "ascend/kernels/tiles.h"

namespace lowp::ascend {

template <class T>
__simd_callee__ inline void fold_register(Bits& largest, __ubuf__ T* x, Bits& magnitude_bits,
                                          Reg::MaskReg& mask, Reg::MaskReg& all) {
  Floats value;
  Bits magnitude;
  load_floats(value, x, mask);
  Reg::And(magnitude, (Bits&)value, magnitude_bits, mask);  // zero outside the mask
  Reg::Max(largest, largest, magnitude, all);
}

template <class T>
__simd_vf__ inline void fold_rows(__ubuf__ float* maxima, __ubuf__ T* x, uint16_t rows,
                                  uint32_t columns, uint32_t pitch) {
  const uint16_t registers = registers_for(columns);
  Reg::MaskReg all = Reg::CreateMask<float>();
  Bits magnitude_bits, largest, reduced;
  Reg::Duplicate(magnitude_bits, kMagnitudeBits);
  for (uint16_t row = 0; row < rows; ++row) {
    load_scales<false>((Floats&)largest, maxima, row);
    uint32_t left = columns;
    for (uint16_t i = 0; i < registers; ++i) {
      Reg::MaskReg mask = Reg::UpdateMask<float>(left);
      fold_register(largest, x + row * pitch + i * kLanes, magnitude_bits, mask, all);
    }
    Reg::Reduce<Reg::ReduceType::MAX>(reduced, largest, all);
    Reg::StoreAlign<float, Reg::StoreDist::DIST_FIRST_ELEMENT_B32>(maxima + row, (Floats&)reduced,
                                                                   all);
  }
}

template <class T>
__simd_vf__ inline void fold_columns(__ubuf__ float* maxima, __ubuf__ T* x, uint16_t rows,
                                     uint32_t columns, uint32_t pitch) {
  const uint16_t registers = registers_for(columns);
  Reg::MaskReg all = Reg::CreateMask<float>();
  Bits magnitude_bits, largest;
  Reg::Duplicate(magnitude_bits, kMagnitudeBits);
  for (uint16_t i = 0; i < registers; ++i) {
    Reg::MaskReg mask = Reg::UpdateMask<float>(columns);
    load_scales<true>((Floats&)largest, maxima, i);
    for (uint16_t row = 0; row < rows; ++row) {
      fold_register(largest, x + row * pitch + i * kLanes, magnitude_bits, mask, all);
    }
    Reg::StoreAlign(maxima + i * kLanes, (Floats&)largest, mask);
  }
}

__simd_vf__ inline void maxima_to_scales(__ubuf__ float* values, float inverse_target,
                                         uint32_t count) {
  constexpr float kSmallestScale = 0x1p-126f;
  const uint16_t registers = registers_for(count);
  Floats one, amax, scale;
  Reg::Duplicate(one, 1.0f);
  for (uint16_t i = 0; i < registers; ++i) {
    Reg::MaskReg mask = Reg::UpdateMask<float>(count);
    Reg::MaskReg finite, usable;
    Reg::LoadAlign(amax, values + i * kLanes);
    Reg::Compares<uint32_t, CMPMODE::LT>(finite, (Bits&)amax, kInfBits, mask);
    Reg::Compares<uint32_t, CMPMODE::NE>(usable, (Bits&)amax, 0u, finite);
    Reg::Muls(scale, amax, inverse_target, usable);
    Reg::Maxs(scale, scale, kSmallestScale, usable);
    Reg::Select(scale, scale, one, usable);
    Reg::StoreAlign(values + i * kLanes, scale, mask);
  }
}

template <class T>
__aicore__ inline void fold_tile(const LocalTensor<float>& maxima, const LocalTensor<T>& x,
                                 const Tile& tile, bool per_column) {
  if (per_column) {
    asc_vf_call<fold_columns<T>>(pointer(maxima), pointer(x), tile.rows, tile.columns,
                                 tile.pitch());
  } else {
    asc_vf_call<fold_rows<T>>(pointer(maxima), pointer(x), tile.rows, tile.columns, tile.pitch());
  }
}

template <class T>
__aicore__ inline void run_amax(const AmaxArguments& args) {
  KeepInfAndNan mode;
  AscendC::TPipe pipe;
  ValidReader<T> input(pipe, args.valid);
  Writer<float> output(pipe, kTileScales);

  const TileGrid grid(args.tiling);
  const int64_t jobs = grid.strips() * args.parts;
  for (int64_t job = AscendC::GetBlockIdx(); job < jobs; job += AscendC::GetBlockNum()) {
    const int64_t strip = job / args.parts, part = job % args.parts;
    const int64_t first = part * args.tiles_per_part;
    const int64_t last = smaller(first + args.tiles_per_part, grid.strip_length());
    Tile tile, results;
    grid.find(grid.index_of(strip, first), tile, results, part, args.parts);
    LocalTensor<float> maxima = output.acquire();
    asc_vf_call<fill_floats>(pointer(maxima), 0.0f, results.columns);
    for (int64_t position = first; position < last; ++position) {
      grid.find(grid.index_of(strip, position), tile, results, part, args.parts);
      LocalTensor<T> x = input.read_valid(args.x, tile);
      fold_tile(maxima, x, tile, args.tiling.per_column);
      input.release(x);
    }
    if (args.inverse_target != 0.0f) {
      asc_vf_call<maxima_to_scales>(pointer(maxima), args.inverse_target, results.columns);
    }
    output.write(maxima, args.out, results);
  }
}

}  // namespace lowp::ascend
