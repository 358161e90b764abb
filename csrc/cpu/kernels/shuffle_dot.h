// The dot kernel's loop for HiF8 on the shuffle tiers. It decodes one step ahead of the sums, as
// the whole chain is too long for the processor to overlap.
#pragma once

#include "cpu/kernels/dot_kernel.h"
#include "cpu/kernels/shuffle_halves.h"

namespace lowp {
namespace {

template <class Math, DotScales kScales, int kRows>
class DotLoop<Math, Hif8Decoder, kScales, kRows> {
 public:
  static constexpr int kWidth = kLanes / kRows >= 4 ? 4 : 2;
  typedef Floats Totals[kRows][kWidth];

  LOWP_INLINE void run(const Hif8Decoder&, const ThinArgs& args, const LaneScales& scales,
                       Rows<kWidth>& b, int64_t chunks, Totals& sums) {
    if (chunks == 0) return;
    const int64_t mended = kScales == DotScales::kValuesOfB || mends_often_
                               ? walk<true>(args, scales, b, chunks, sums)
                               : walk<false>(args, scales, b, chunks, sums);
    mends_often_ = mended * kChunksPerMiss > chunks * kWidth;
  }

 private:
  // A mispredicted branch costs as much as mending this many registers of codes.
  static constexpr int64_t kChunksPerMiss = 12;

  // Returns how many registers of codes needed mending.
  template <bool kAlwaysMend>
  static LOWP_INLINE int64_t walk(const ThinArgs& args, const LaneScales& scales, Rows<kWidth>& b,
                                  uint64_t chunks, Totals& sums) {
    const HalfDecoder decoder;
    Halves steps[2][kWidth], *current = steps[0], *next = steps[1];
    int64_t mended = 0;
    const auto decode = [&](uint64_t chunk, Halves* halves) LOWP_INLINE_LAMBDA {
      const int64_t ahead = b.ahead_of(chunk, args.b);
      LOWP_UNROLL
      for (int w = 0; w < kWidth; ++w) {
        prefetch</*kIntoL1=*/kRows <= 2>(b.codes[w], ahead);
        Words codes = load<Words>(b.codes[w] + chunk * kChunk);
        if (kScales == DotScales::kSumsOfB) codes = in_quad_order(codes);
        if (decoder.decode<kAlwaysMend>(codes, halves[w])) ++mended;
      }
    };
    decode(0, current);
    for (uint64_t chunk = 0; chunk < chunks; ++chunk) {
      if (__builtin_expect(chunk + 1 < chunks, 1)) decode(chunk + 1, next);
      multiply(args, scales, b, chunk, current, sums);
      Halves* const used = current;
      current = next, next = used;
    }
    return mended;
  }

  static LOWP_INLINE void multiply(const ThinArgs& args, const LaneScales& scales,
                                   const Rows<kWidth>& b, uint64_t chunk, const Halves* halves,
                                   Totals& sums) {
    const auto a = [&](int r, int i) LOWP_INLINE_LAMBDA {
      return load<Floats>(args.a + r * args.a_stride + chunk * kChunk + i * kLanes);
    };
    Floats factors[kWidth] = {};
    LOWP_UNROLL
    for (int i = 0; i < 4; ++i) {
      Floats values[kWidth];
      LOWP_UNROLL
      for (int w = 0; w < kWidth; ++w) {
        values[w] = halves[w][i];
        if (kScales == DotScales::kNone) continue;
        if (kScales == DotScales::kValuesOfB || i == 0) {
          const int64_t index = kScales == DotScales::kValuesOfB ? 4 * chunk + i : chunk;
          factors[w] = scales_of(b.scales[w], scales, index);
          prefetch(reinterpret_cast<const char*>(b.scales[w] + scales.windows[index]),
                   b.scales_ahead);
        }
        values[w] *= factors[w];
      }
      LOWP_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats row = kept(a(r, i));
        LOWP_UNROLL
        for (int w = 0; w < kWidth; ++w) sums[r][w] = add_product(sums[r][w], row, values[w]);
      }
    }
  }

  bool mends_often_ = false;  // in the rows before
};

}  // namespace
}  // namespace lowp
