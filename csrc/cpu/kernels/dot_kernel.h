// A product for a few rows, where the codes of b run along K: kRows by kWidth dot products at a
// time, each in the lanes of one register.
#pragma once

#include "cpu/kernels/vectors.h"

namespace lowp {
namespace {

// The kWidth rows of b that are being read. Past the last row that one is read again, and those
// sums land in the padding.
template <int kWidth>
struct Rows {
  const char* codes[kWidth];
  const float* scales[kWidth];
  RowPrefetcher ahead;  // later rows, in order, since memory serves one stream faster than many
};

template <int kWidth>
LOWP_INLINE Floats scales_of(const Rows<kWidth>& b, int w, const LaneScales& scales, int64_t span) {
  const int32_t* blocks = scales.blocks + span * kLanes;
  const float* first = b.scales[w] + blocks[0];
  if (scales.span > kChunk) return splat(*first);
  return permute(load_some(first, scales.block_count - blocks[0]), load<Ints>(blocks) - blocks[0]);
}

// Multiplies one register of codes from each row of b.
template <class Math, Scaling kScaling, int kRows, int kWidth>
LOWP_INLINE void dot_chunk(const ThinArgs& args, const LaneScales& scales, Rows<kWidth>& b,
                           uint64_t at, int64_t count, Floats (&sums)[kRows][kWidth]) {
  constexpr int kVectors = 4 / Math::kDepth;
  b.ahead.template advance<kWidth * kChunk>();
  Words values[kWidth][kVectors];
  LOWP_UNROLL
  for (int w = 0; w < kWidth; ++w) {
    const Words codes = load_bytes(b.codes[w] + at, count);
    if constexpr (kScaling == Scaling::kPartialSums) {
      Math::decode_transposed(codes, values[w]);
    } else {
      Math::decode(codes, values[w]);
    }
    if constexpr (kScaling == Scaling::kValues) {
      LOWP_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        values[w][i] = Words(Floats(values[w][i]) * scales_of(b, w, scales, at / kLanes + i));
      }
    }
  }
  const uint32_t* a = args.a + at / Math::kDepth;
  LOWP_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    LOWP_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words row = load<Words>(a + r * args.a_stride + i * kLanes);
      LOWP_UNROLL
      for (int w = 0; w < kWidth; ++w)
        sums[r][w] = Math::multiply_add(sums[r][w], row, values[w][i]);
    }
  }
}

// Adds one span's products, times their scales. Only a span of one register may be cut short.
template <class Math, int kRows, int kWidth>
LOWP_INLINE void dot_span(const ThinArgs& args, const LaneScales& scales, Rows<kWidth>& b,
                          int64_t span, int64_t count, Floats (&sums)[kRows][kWidth]) {
  constexpr Scaling kScaling = Scaling::kPartialSums;
  Floats partial[kRows][kWidth] = {};
  int64_t at = span * scales.span;
  const int64_t end = at + scales.span;
  do {
    dot_chunk<Math, kScaling>(args, scales, b, at, count, partial);
    at += kChunk;
  } while (count == kChunk && at < end);
  LOWP_UNROLL
  for (int w = 0; w < kWidth; ++w) {
    const Floats factors = scales_of(b, w, scales, span);
    if (scales.a) {
      const float* a = scales.a + span * kLanes;
      LOWP_UNROLL
      for (int r = 0; r < kRows; ++r) {
        sums[r][w] += partial[r][w] * (factors * load<Floats>(a + r * scales.a_stride));
      }
    } else {
      LOWP_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r][w] += partial[r][w] * factors;
    }
  }
}

// Over all kLanes registers, lane i of the result is the sum of register i's lanes.
template <int kFirst, int kCount, int kRows, int kWidth>
LOWP_INLINE Floats sum_each(const Floats (&sums)[kRows][kWidth]) {
  static_assert(kRows * kWidth <= kLanes);
  if constexpr (kFirst >= kRows * kWidth) {
    return Floats{};
  } else if constexpr (kCount == 1) {
    return sums[kFirst / kWidth][kFirst % kWidth];
  } else {
    constexpr int kHalf = kCount / 2;
    return add_pairs(sum_each<kFirst, kHalf>(sums), sum_each<kFirst + kHalf, kHalf>(sums));
  }
}

template <class Math, Scaling kScaling, int kRows, int kWidth>
void dot_rows(const ThinArgs args, const LaneScales scales) {
  const int64_t tail = args.b.k % kChunk, end = args.b.k - tail;
  const int64_t spans = kScaling == Scaling::kPartialSums ? end / scales.span : 0;
  const float* scale_row = scales.b.data;
  int64_t row_in_block = scales.first_row;
  for (int64_t first = 0; first < args.b.rows; first += kWidth) {
    Rows<kWidth> b = {};
    LOWP_UNROLL
    for (int w = 0; w < kWidth; ++w) {
      b.codes[w] = args.b.data + lesser(first + w, args.b.rows - 1) * args.b.stride;
      b.scales[w] = scale_row;
      if (kScaling == Scaling::kResult || first + w + 1 >= args.b.rows) continue;
      if (++row_in_block < scales.b.row_block) continue;
      scale_row += scales.b.row_stride;
      row_in_block = 0;
    }
    b.ahead = {b.codes[0], args.read_ahead, args.b.stride, args.b.k};
    Floats sums[kRows][kWidth] = {};
    // The tail goes first: after the loop, it would have GCC copy every sum on every step.
    if constexpr (kScaling == Scaling::kPartialSums) {
      if (tail) dot_span<Math>(args, scales, b, spans, tail, sums);
      for (int64_t span = 0; span < spans; ++span)
        dot_span<Math>(args, scales, b, span, kChunk, sums);
    } else {
      if (tail) dot_chunk<Math, kScaling>(args, scales, b, end, tail, sums);
      for (int64_t at = 0; at < end; at += kChunk) {
        dot_chunk<Math, kScaling>(args, scales, b, at, kChunk, sums);
      }
    }
    float totals[kLanes];
    store(totals, sum_each<0, kLanes>(sums));
    LOWP_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float* target = args.sums.data + r * args.sums.stride + first;
      LOWP_UNROLL
      for (int w = 0; w < kWidth; ++w) target[w] += totals[r * kWidth + w];
    }
  }
}

template <class Math, int kRows>
void dot(const ThinArgs& args, const LaneScales& scales) {
  // The sums may take half of the registers, and so may those of a span and the totals together.
  constexpr int kFit = kLanes / kRows;
  constexpr int kWidth = kFit >= 8 ? 4 : kFit >= 2 ? 2 : 1;
  constexpr int kSpanWidth = kFit >= 8 ? 4 : kFit >= 4 ? 2 : 1;
  if (scales.scaling == Scaling::kPartialSums) {
    return dot_rows<Math, Scaling::kPartialSums, kRows, kSpanWidth>(args, scales);
  }
  if constexpr (Math::kDepth == 1) {
    if (scales.scaling == Scaling::kValues) {
      return dot_rows<Math, Scaling::kValues, kRows, kWidth>(args, scales);
    }
  }
  dot_rows<Math, Scaling::kResult, kRows, kWidth>(args, scales);
}

}  // namespace
}  // namespace lowp
