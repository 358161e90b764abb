// A product for a few rows, where the codes of b run along K: kRows by kWidth dot products at a
// time, each in the lanes of one register.
#pragma once

#include "cpu/kernels/vectors.h"

namespace lowp {
namespace {

// The kWidth rows of b that are being read. Each belongs to its own run of rows, since memory
// serves a few long streams faster than one, or than many short ones.
template <int kWidth>
struct Rows {
  const char* codes[kWidth];
  const float* scales[kWidth];
  int64_t rows_ahead, bytes_ahead, scales_ahead;  // how far the prefetches lead, in bytes

  // Where a chunk's prefetch goes. Near the end of a row, it moves on to the next.
  LOWP_INLINE int64_t ahead_of(uint64_t chunk, const Block& b) const {
    const int64_t later = chunk * kChunk + bytes_ahead;
    return rows_ahead + (later < b.k ? later : later + b.stride - b.k);
  }
};

LOWP_INLINE Floats scales_of(const float* row, const LaneScales& scales, int64_t index) {
  return permute(load<Floats>(row + scales.windows[index]),
                 load<Ints>(scales.picks + index * kLanes));
}

enum class DotScales { kNone, kValuesOfB, kRegistersOfB, kSumsOfB, kSumsOfBoth };

// Multiplies one register of codes from each row of b.
template <class Math, DotScales kScales, class Decoder, int kRows, int kWidth>
LOWP_INLINE void dot_chunk(const Decoder& decoder, const ThinArgs& args, const LaneScales& scales,
                           Rows<kWidth>& b, uint64_t chunk, int64_t count,
                           Floats (&sums)[kRows][kWidth]) {
  constexpr int kVectors = 4 / Math::kDepth;
  constexpr bool kOnSums = kScales >= DotScales::kSumsOfB;
  const int64_t ahead = b.ahead_of(chunk, args.b);
  Words values[kWidth][kVectors];
  Floats factors[kWidth] = {};
  LOWP_UNROLL
  for (int w = 0; w < kWidth; ++w) {
    prefetch</*kIntoL1=*/kRows <= 2>(b.codes[w], ahead);  // more rows of a need L1 themselves
    const Words codes = load_bytes(b.codes[w] + chunk * kChunk, count);
    if constexpr (kOnSums) {
      Math::decode_transposed(decoder, codes, values[w]);
      factors[w] = scales_of(b.scales[w], scales, chunk);
      prefetch(reinterpret_cast<const char*>(b.scales[w] + scales.windows[chunk]), b.scales_ahead);
    } else {
      Math::decode(decoder, codes, values[w]);
    }
    LOWP_UNROLL
    for (int i = 0; kScales == DotScales::kValuesOfB && i < kVectors; ++i) {
      const int64_t index = chunk * kVectors + i;
      values[w][i] = Words(Floats(values[w][i]) * scales_of(b.scales[w], scales, index));
      prefetch(reinterpret_cast<const char*>(b.scales[w] + scales.windows[index]), b.scales_ahead);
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
      sums[r][w] = add_product(sums[r][w], partial[w], factor);
    }
  }
}

// The loop over the rows' whole registers of codes. A tier may specialize it.
template <class Math, class Decoder, DotScales kScales, int kRows>
class DotLoop {
 public:
  // The sums may take half of the registers.
  static constexpr int kFit = kLanes / kRows, kWidth = kFit >= 8 ? 4 : kFit >= 2 ? 2 : 1;

  LOWP_INLINE void run(const Decoder& decoder, const ThinArgs& args, const LaneScales& scales,
                       Rows<kWidth>& b, int64_t chunks, Floats (&sums)[kRows][kWidth]) {
    for (int64_t i = 0; i < chunks; ++i)
      dot_chunk<Math, kScales>(decoder, args, scales, b, i, kChunk, sums);
  }
};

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

template <class Math, class Decoder, DotScales kScales, int kRows>
void dot_rows(const ThinArgs args, const LaneScales scales) {
  DotLoop<Math, Decoder, kScales, kRows> loop;
  constexpr int kWidth = decltype(loop)::kWidth;
  const Decoder decoder(args.b.dtype);
  const int64_t chunks = args.b.k / kChunk, tail = args.b.k % kChunk;
  const int64_t run = ceil_div(args.b.rows, kWidth);
  constexpr int64_t kAhead = kRows <= 2 ? 2560 : 6144;  // bytes
  const int64_t rows_ahead = kAhead / args.b.k;
  Rows<kWidth> b = {{},
                    {},
                    rows_ahead * args.b.stride,
                    kAhead % args.b.k,
                    (rows_ahead + 1) * scales.b.row_stride * 4};
  for (int64_t first = 0; first < run; ++first) {
    float short_rows[kWidth][kLanes];  // scales that would not fill a window
    LOWP_UNROLL
    for (int w = 0; w < kWidth; ++w) {
      // Past the last row it is read again, and those sums land in the padding.
      const int64_t row = lesser(first + w * run, args.b.rows - 1);
      b.codes[w] = args.b.data + row * args.b.stride;
      if (kScales == DotScales::kNone) continue;
      const int64_t block =
          scales.b.row_block == 1 ? row : (scales.first_row + row) / scales.b.row_block;
      b.scales[w] = scales.b.data + block * scales.b.row_stride;
      if (scales.block_count >= kLanes) continue;
      prefetch(reinterpret_cast<const char*>(b.scales[w]), b.scales_ahead);
      store(short_rows[w], load_some(b.scales[w], scales.block_count));
      b.scales[w] = short_rows[w];
    }
    Floats sums[kRows][kWidth] = {};
    // The tail goes first: after the loop, it would have GCC copy every sum on every step.
    if constexpr (kScales != DotScales::kRegistersOfB) {  // whose K has no tail
      if (tail) dot_chunk<Math, kScales>(decoder, args, scales, b, chunks, tail, sums);
    }
    loop.run(decoder, args, scales, b, chunks, sums);
    float totals[kLanes];
    store(totals, sum_each<0, kLanes>(sums));
    LOWP_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float* target = args.sums.data + r * args.sums.stride + first;
      LOWP_UNROLL
      for (int w = 0; w < kWidth; ++w) target[w * run] += totals[r * kWidth + w];
    }
  }
}

template <class Math, class Decoder, int kRows>
void dot(const ThinArgs& args, const LaneScales& scales) {
  // Float32 rows of `a` carry their own scales, and only float32 values can take those of b.
  constexpr DotScales kOwn = Math::kDepth == 1 ? DotScales::kValuesOfB : DotScales::kSumsOfBoth;
  if (scales.scaling == Scaling::kValues || scales.a)
    return dot_rows<Math, Decoder, kOwn, kRows>(args, scales);
  if (scales.scaling == Scaling::kResult)
    return dot_rows<Math, Decoder, DotScales::kNone, kRows>(args, scales);
  if constexpr (scales_by_registers(kLanes)) {
    if (scales.by_registers)
      return dot_rows<Math, Decoder, DotScales::kRegistersOfB, kRows>(args, scales);
  }
  dot_rows<Math, Decoder, DotScales::kSumsOfB, kRows>(args, scales);
}

}  // namespace
}  // namespace lowp
