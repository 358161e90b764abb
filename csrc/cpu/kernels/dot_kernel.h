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

LOWP_INLINE Floats scales_of(const float* row, const LaneScales& scales, int64_t index) {
  return permute(load<Floats>(row + scales.windows[index]),
                 load<Ints>(scales.picks + index * kLanes));
}

enum class DotScales { kNone, kValuesOfB, kSumsOfB, kSumsOfBoth };

// Multiplies one register of codes from each row of b.
template <class Math, DotScales kScales, int kRows, int kWidth>
LOWP_INLINE void dot_chunk(const ThinArgs& args, const LaneScales& scales, Rows<kWidth>& b,
                           uint64_t chunk, int64_t count, Floats (&sums)[kRows][kWidth]) {
  constexpr int kVectors = 4 / Math::kDepth;
  constexpr bool kOnSums = kScales >= DotScales::kSumsOfB;
  b.ahead.template advance<kWidth * kChunk>();
  Words values[kWidth][kVectors];
  Floats factors[kWidth] = {};
  LOWP_UNROLL
  for (int w = 0; w < kWidth; ++w) {
    const Words codes = load_bytes(b.codes[w] + chunk * kChunk, count);
    if constexpr (kOnSums) {
      Math::decode_transposed(codes, values[w]);
      factors[w] = scales_of(b.scales[w], scales, chunk);
      prefetch(reinterpret_cast<const char*>(b.scales[w] + scales.windows[chunk]),
               scales.read_ahead);
    } else {
      Math::decode(codes, values[w]);
    }
    LOWP_UNROLL
    for (int i = 0; kScales == DotScales::kValuesOfB && i < kVectors; ++i) {
      const int64_t index = chunk * kVectors + i;
      values[w][i] = Words(Floats(values[w][i]) * scales_of(b.scales[w], scales, index));
      prefetch(reinterpret_cast<const char*>(b.scales[w] + scales.windows[index]),
               scales.read_ahead);
    }
  }
  const uint32_t* a = args.a + chunk * kVectors * kLanes;
  LOWP_UNROLL
  for (int r = 0; r < kRows; ++r) {
    Floats partial[kWidth] = {};
    LOWP_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const Words row = load<Words>(a + r * args.a_stride + i * kLanes);
      LOWP_UNROLL
      for (int w = 0; w < kWidth; ++w) {
        Floats& sum = kOnSums ? partial[w] : sums[r][w];
        sum = Math::multiply_add(sum, row, values[w][i]);
      }
    }
    LOWP_UNROLL
    for (int w = 0; kOnSums && w < kWidth; ++w) {
      Floats factor = factors[w];
      if (kScales == DotScales::kSumsOfBoth) {
        factor *= load<Floats>(scales.a + r * scales.a_stride + chunk * kLanes);
      }
      sums[r][w] += partial[w] * factor;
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

template <class Math, DotScales kScales, int kRows>
void dot_rows(const ThinArgs args, const LaneScales scales) {
  // The sums may take half of the registers.
  constexpr int kFit = kLanes / kRows;
  constexpr int kWidth = kFit >= 8 ? 4 : kFit >= 2 ? 2 : 1;
  const int64_t chunks = args.b.k / kChunk, tail = args.b.k % kChunk;
  const float* scale_row = scales.b.data;
  int64_t row_in_block = scales.first_row;
  for (int64_t first = 0; first < args.b.rows; first += kWidth) {
    Rows<kWidth> b = {};
    float short_rows[kWidth][kLanes];  // scales that would not fill a window
    LOWP_UNROLL
    for (int w = 0; w < kWidth; ++w) {
      b.codes[w] = args.b.data + lesser(first + w, args.b.rows - 1) * args.b.stride;
      if (kScales == DotScales::kNone) continue;
      b.scales[w] = scale_row;
      if (scales.block_count < kLanes) {
        store(short_rows[w], load_some(scale_row, scales.block_count));
        prefetch(reinterpret_cast<const char*>(scale_row), scales.read_ahead);
        b.scales[w] = short_rows[w];
      }
      if (first + w + 1 >= args.b.rows || ++row_in_block < scales.b.row_block) continue;
      scale_row += scales.b.row_stride;
      row_in_block = 0;
    }
    b.ahead = {b.codes[0], args.read_ahead, args.b.stride, args.b.k};
    Floats sums[kRows][kWidth] = {};
    // The tail goes first: after the loop, it would have GCC copy every sum on every step.
    if (tail) dot_chunk<Math, kScales>(args, scales, b, chunks, tail, sums);
    for (int64_t i = 0; i < chunks; ++i) dot_chunk<Math, kScales>(args, scales, b, i, kChunk, sums);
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
  // Float32 rows of `a` carry their own scales, and only float32 values can take those of b.
  constexpr DotScales kOwn = Math::kDepth == 1 ? DotScales::kValuesOfB : DotScales::kSumsOfBoth;
  if (scales.scaling == Scaling::kValues || scales.a)
    return dot_rows<Math, kOwn, kRows>(args, scales);
  if (scales.scaling == Scaling::kResult)
    return dot_rows<Math, DotScales::kNone, kRows>(args, scales);
  dot_rows<Math, DotScales::kSumsOfB, kRows>(args, scales);
}

}  // namespace
}  // namespace lowp
