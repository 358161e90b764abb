// A product for a few rows, where the codes of b lie side by side across K.
#pragma once

#include "cpu/kernels/pack_kernels.h"

namespace lowp {
namespace {

// Walks a band of K from left to right, so that memory sees a few long streams.
template <class Math, int kRows>
void axpy(const ThinArgs& source) {
  constexpr int64_t kBand = 8;
  const ThinArgs args = source;
  const Block& b = args.b;
  for (int64_t band = 0; band < b.k; band += kBand) {
    in_steps<kChunk>(b.rows, [&](int64_t column, int64_t count) LOWP_INLINE_LAMBDA {
      const auto sum_at = [&](int i) LOWP_INLINE_LAMBDA {
        return args.sums.data + i / 4 * args.sums.stride + column + i % 4 * kLanes;
      };
      Floats sums[kRows * 4];
      LOWP_UNROLL
      for (int i = 0; i < kRows * 4; ++i) sums[i] = load<Floats>(sum_at(i));
      const int64_t height = lesser(kBand, b.k - band);
      in_steps<Math::kDepth>(height, [&](int64_t offset, int64_t depth) LOWP_INLINE_LAMBDA {
        const char* codes = b.data + (band + offset) * b.stride + column;
        for (int i = 0; i < Math::kDepth; ++i) prefetch(codes, (kBand + i) * b.stride);
        Words values[4];
        decode_across_k<Math>(codes, b.stride, depth, count, values);
        const uint32_t* a = args.a + uint64_t(band + offset) / Math::kDepth;
        LOWP_UNROLL
        for (int i = 0; i < kRows * 4; ++i) {
          sums[i] = Math::multiply_add(sums[i], splat(a[i / 4 * args.a_stride]), values[i % 4]);
        }
      });
      LOWP_UNROLL
      for (int i = 0; i < kRows * 4; ++i) store(sum_at(i), sums[i]);
    });
  }
}

}  // namespace
}  // namespace lowp
