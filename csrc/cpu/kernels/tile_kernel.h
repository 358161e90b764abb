// The general product's inner loop: kRows by kPanels registers of sums. Each step broadcasts one
// word of every row of `a` against one register of every panel of `b`.
#pragma once

#include "cpu/kernels/vectors.h"

namespace lowp {
namespace {

// A tier that can multiply by one lane of a register specialises this.
template <class Math>
LOWP_INLINE Words broadcast_row(const uint32_t* a, int row, uint32_t mask) {
  return splat(a[row] & mask);
}

// One step. Only the bits of `mask` in each word take part.
template <class Math, int kRows, int kPanels>
LOWP_INLINE void multiply_words(const uint32_t* a, const uint32_t* b, int64_t panel_stride,
                                Floats (&sums)[kRows][kPanels], uint32_t mask = ~0u) {
  Words columns[kPanels];
  LOWP_UNROLL
  for (int p = 0; p < kPanels; ++p) columns[p] = load<Words>(b + p * panel_stride) & mask;
  LOWP_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Words row = broadcast_row<Math>(a, r, mask);
    LOWP_UNROLL
    for (int p = 0; p < kPanels; ++p) sums[r][p] = Math::multiply_add(sums[r][p], row, columns[p]);
  }
}

template <int kRows, int kPanels>
LOWP_INLINE void store_tile(const Floats (&sums)[kRows][kPanels], Sums out, bool accumulate) {
  LOWP_UNROLL
  for (int r = 0; r < kRows; ++r) {
    LOWP_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      float* target = out.data + r * out.stride + p * kLanes;
      store(target, accumulate ? load<Floats>(target) + sums[r][p] : sums[r][p]);
    }
  }
}

template <class Math, int kRows, int kPanels>
void tile(const TileArgs& args) {
  Floats sums[kRows][kPanels] = {};
  const uint32_t* a = args.a;
  const uint32_t* b = args.b.data;
  const int64_t panel_stride = args.b.stride;
  const auto step = [&]() LOWP_INLINE_LAMBDA {
    multiply_words<Math>(a, b, panel_stride, sums);
    a += kLanes;
    b += kLanes;
  };
  const Lines lines = args.prefetch;
  for (int64_t run = 0; run < lines.runs; ++run) {
    for (int64_t line = 0; line < lines.length; ++line) {
      prefetch(lines.start, run * lines.stride + line * kCacheLine);
      step();
    }
  }
  for (int64_t i = lines.runs * lines.length; i < args.steps; ++i) step();
  store_tile(sums, args.sums, args.accumulate);
}

template <class Math, int kRows, int kPanels>
void scaled_tile(const TileArgs& args, const TileScales& scales) {
  Floats totals[kRows][kPanels] = {};
  const Lines lines = args.prefetch;
  RowPrefetcher ahead = {lines.start, 0, lines.stride, lines.length * kCacheLine};
  const int64_t prefetching_steps = lines.runs * lines.length;
  uint64_t start = 0;
  for (int64_t i = 0; i < scales.segment_count; ++i) {
    const Segment segment = scales.segments[i];
    const uint64_t end = segment.end;
    Floats sums[kRows][kPanels] = {};
    const auto step = [&](int64_t word, uint32_t mask) LOWP_INLINE_LAMBDA {
      multiply_words<Math>(args.a + word * kLanes, args.b.data + word * kLanes, args.b.stride, sums,
                           mask);
    };
    // A segment may start or end in the middle of a pair of bfloat16.
    if (start % Math::kDepth) step(start / Math::kDepth, 0xFFFF0000);
    if (end % Math::kDepth) step(end / Math::kDepth, 0x0000FFFF);
    const int64_t last = end / Math::kDepth;
    for (int64_t word = (start + Math::kDepth - 1) / Math::kDepth; word < last; ++word) {
      if (word < prefetching_steps) ahead.advance<kCacheLine>();
      step(word, ~0u);
    }
    start = end;

    const auto add = [&](auto times_a_scale) LOWP_INLINE_LAMBDA {
      LOWP_UNROLL
      for (int p = 0; p < kPanels; ++p) {
        const Floats b =
            load<Floats>(scales.b.data + p * scales.b.stride + segment.b_block * kLanes);
        LOWP_UNROLL
        for (int r = 0; r < kRows; ++r) {
          totals[r][p] = add_product(totals[r][p], sums[r][p], times_a_scale(b, r));
        }
      }
    };
    if (scales.a) {
      add([&](Floats b, int r) {
        return b * load<float>(scales.a + segment.a_block * kLanes + r);
      });
    } else {
      add([](Floats b, int) { return b; });
    }
  }
  store_tile(totals, args.sums, args.accumulate);
}

}  // namespace
}  // namespace lowp
