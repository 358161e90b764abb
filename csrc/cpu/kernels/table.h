// Instantiates the kernel templates for the including file's instruction set.
#pragma once

#include "cpu/kernels/codec_kernels.h"
#include "cpu/kernels/gemm_kernels.h"
#include "cpu/kernels/stream_kernel.h"

namespace lowp {
namespace {

// A tile is kRows by kPanels registers.
template <int kRows, int kPanels>
struct Float32Math {
  static constexpr int kDepth = 1, kTileRows = kRows, kTilePanels = kPanels;

  static LOWP_INLINE Floats multiply_add(Floats sum, Words a, Words b) {
    return sum + Floats(a) * Floats(b);
  }
  template <DType kType>
  static LOWP_INLINE Words load_floats(const char* source, int64_t count) {
    return Words(to_float32<kType>(load_raw<kType>(source, count)));
  }
  static LOWP_INLINE void decode(Words codes, Words (&values)[4]) { decode_chunk(codes, values); }
  static LOWP_INLINE void decode_transposed(Words codes, Words (&values)[4]) {
    decode_quads(codes, values);
  }
  static LOWP_INLINE void decode_interleaved(const Words (&lines)[1], Words (&values)[4]) {
    decode_chunk(lines[0], values);
  }
};

template <class Math, int kRows = Math::kTileRows, int kPanels = Math::kTilePanels>
constexpr void add_kernels(Engine& engine) {
  engine.tile[kRows - 1][kPanels - 1] = tile<Math, kRows, kPanels>;
  if constexpr (kPanels > 1) {
    add_kernels<Math, kRows, kPanels - 1>(engine);
  } else {
    engine.dot[kRows - 1] = dot<Math, kRows>;
    if constexpr (kRows <= kMaxAxpyRows) engine.axpy[kRows - 1] = axpy<Math, kRows>;
    if constexpr (kRows > 1) add_kernels<Math, kRows - 1>(engine);
  }
}

template <class Math>
constexpr Engine make_engine() {
  static_assert(kLanes % Math::kTileRows == 0, "a tile's rows lie in one panel");
  Engine engine = {kLanes,
                   Math::kDepth,
                   Math::kTileRows,
                   Math::kTilePanels,
                   pack_along_k<Math>,
                   pack_across_k<Math>,
                   pack_row<Math>,
                   {},
                   {},
                   {},
                   {}};
  add_kernels<Math>(engine);
  // Float32 multiplies leave no ports idle for decoding.
  if constexpr (Math::kDepth == 2) {
    engine.stream[0] = stream<Math, 1>;
    engine.stream[1] = stream<Math, 2>;
  }
  return engine;
}

template <class Math>
constexpr Kernels make_kernels(const CodecKernels& codec) {
  return {codec, make_engine<Math>(), nullptr, scale_panels, finish};
}

}  // namespace
}  // namespace lowp
