// A product for a few rows, where the codes of b lie side by side across K.
#pragma once

#include "cpu/kernels/pack_kernels.h"

namespace lowp {
namespace {

// Adds `height` of K, from `band`, to kVectors of the four registers of sums that each row has for
// one register of codes.
template <class Math, int kRows, int kFirst, int kVectors, class Decoder>
LOWP_INLINE void axpy_piece(const Decoder& decoder, const ThinArgs& args, int64_t band,
                            int64_t height, int64_t column, int64_t count, RowPrefetcher& ahead) {
  const Block& b = args.b;
  const auto sum_at = [&](int i) LOWP_INLINE_LAMBDA {
    return args.sums.data + i / kVectors * args.sums.stride + column +
           (kFirst + i % kVectors) * kLanes;
  };
  Floats sums[kRows * kVectors];
  LOWP_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) sums[i] = load<Floats>(sum_at(i));
  in_steps<Math::kDepth>(height, [&](int64_t offset, int64_t depth) LOWP_INLINE_LAMBDA {
    const char* codes = b.data + (band + offset) * b.stride + column;
    if (kFirst == 0) ahead.advance<Math::kDepth * kChunk>();
    Words values[4];
    decode_across_k<Math>(decoder, codes, b.stride, depth, count, values);
    const uint32_t* a = args.a + uint64_t(band + offset) / Math::kDepth;
    LOWP_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      const Words word = splat(a[i / kVectors * args.a_stride]);
      sums[i] = Math::multiply_add(sums[i], word, values[kFirst + i % kVectors]);
    }
  });
  LOWP_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) store(sum_at(i), sums[i]);
}

// All four of those registers. A tier may overload it for a decoder.
template <class Math, int kRows, int kBand, class Decoder>
LOWP_INLINE void axpy_column(const Decoder& decoder, const ThinArgs& args, int64_t band,
                             int64_t height, int64_t column, int64_t count, RowPrefetcher& ahead) {
  if constexpr (kRows <= 4) {
    axpy_piece<Math, kRows, 0, 4>(decoder, args, band, height, column, count, ahead);
  } else {
    axpy_piece<Math, kRows, 0, 2>(decoder, args, band, height, column, count, ahead);
    axpy_piece<Math, kRows, 2, 2>(decoder, args, band, height, column, count, ahead);
  }
}

// Walks a band of K from left to right, so that memory sees a few long streams.
template <class Math, class Decoder, int kRows>
void axpy(const ThinArgs& source) {
  constexpr int64_t kBand = kRows <= 4 ? 8 : 16;
  const ThinArgs args = source;
  const Decoder decoder(args.b.dtype);
  for (int64_t band = 0; band < args.b.k; band += kBand) {
    const int64_t height = lesser(kBand, args.b.k - band);
    RowPrefetcher ahead = {args.b.data, (band + height) * args.b.stride, args.b.stride,
                           args.b.rows};
    in_steps<kChunk>(args.b.rows, [&](int64_t column, int64_t count) LOWP_INLINE_LAMBDA {
      axpy_column<Math, kRows, kBand>(decoder, args, band, height, column, count, ahead);
    });
  }
}

}  // namespace
}  // namespace lowp
