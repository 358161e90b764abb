// The multiplying loops, and the epilogue that turns their float32 sums into results.
#pragma once

#include "cpu/kernels/pack_kernels.h"

namespace lowp {
namespace {

// kRows by kPanels registers of sums. Each step broadcasts one word of every row of `a` against
// one register of every panel of `b`.
template <class Math, int kRows, int kPanels>
void tile(const TileArgs& args) {
  Floats sums[kRows][kPanels] = {};
  const uint32_t* a = args.a;
  const uint32_t* b = args.b.data;
  const int64_t panel_stride = args.b.stride;
  const auto step = [&]() LOWP_INLINE_LAMBDA {
    Words columns[kPanels];
    LOWP_UNROLL
    for (int p = 0; p < kPanels; ++p) columns[p] = load<Words>(b + p * panel_stride);
    LOWP_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words row = splat(a[r]);
      LOWP_UNROLL
      for (int p = 0; p < kPanels; ++p)
        sums[r][p] = Math::multiply_add(sums[r][p], row, columns[p]);
    }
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

  const TileArgs end = args;  // a copy, which the stores cannot alias
  LOWP_UNROLL
  for (int r = 0; r < kRows; ++r) {
    LOWP_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      float* target = end.sums.data + r * end.sums.stride + p * kLanes;
      Floats sum = sums[r][p];
      if (end.a_scales) sum *= load<Floats>(end.b_scales + p * kLanes) * end.a_scales[r];
      store(target, end.accumulate ? load<Floats>(target) + sum : sum);
    }
  }
}

// Prefetches later rows one after another while several are read side by side, since memory serves
// one stream faster than many.
struct RowPrefetcher {
  const char* base;
  int64_t row_offset, stride, length;
  int64_t at = 0;

  template <int kBytes>
  LOWP_INLINE void advance() {
    LOWP_UNROLL
    for (int line = 0; line < kBytes; line += kCacheLine) prefetch(base, row_offset + at + line);
    at += kBytes;
    row_offset += at >= length ? stride : 0;
    at -= at >= length ? length : 0;
  }
};

// Dot products of kRows rows of `a` with kWidth rows of codes, over [start, start + size) of K.
// kWhole promises whole registers of codes.
template <class Math, bool kWhole, int kRows, int kWidth>
LOWP_INLINE void dot_span(const ThinArgs& args, const char* const (&b)[kWidth], int64_t start,
                          int64_t size, RowPrefetcher& ahead, Floats (&sums)[kRows][kWidth]) {
  constexpr int kVectors = 4 / Math::kDepth;
  const auto step = [&](int64_t at, int64_t count) LOWP_INLINE_LAMBDA {
    const uint32_t* a = args.a + uint64_t(at) / Math::kDepth;
    ahead.advance<kWidth * kChunk>();
    Words values[kWidth][kVectors];
    LOWP_UNROLL
    for (int w = 0; w < kWidth; ++w) {
      Math::decode(load_bytes(b[w] + at, count), values[w]);
    }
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
  };
  // The tail goes first: after the loop, it would have GCC copy every sum on every step.
  const int64_t tail = kWhole ? 0 : size % kChunk, end = start + size - tail;
  if (tail) step(end, tail);
  for (int64_t at = start; at < end; at += kChunk) step(at, kChunk);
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

template <class Math, int kRows, int kWidth, bool kScaled>
void dot_rows(const ThinArgs args) {
  for (int64_t first = 0; first < args.b.rows; first += kWidth) {
    // Past the last row it is read again, and those sums land in the padding.
    const char* b[kWidth];
    LOWP_UNROLL
    for (int w = 0; w < kWidth; ++w) {
      b[w] = args.b.data + lesser(first + w, args.b.rows - 1) * args.b.stride;
    }
    RowPrefetcher ahead = {b[0], args.read_ahead, args.b.stride, args.b.k};
    Floats sums[kRows][kWidth] = {};
    if constexpr (kScaled) {
      const float* scales = args.b_scales + first;
      for (int64_t at = 0; at < args.b.k; at += args.segment, scales += args.sums.stride) {
        Floats partial[kRows][kWidth] = {};
        dot_span<Math, true>(args, b, at, args.segment, ahead, partial);
        LOWP_UNROLL
        for (int i = 0; i < kRows * kWidth; ++i) {
          sums[i / kWidth][i % kWidth] += partial[i / kWidth][i % kWidth] * scales[i % kWidth];
        }
      }
    } else {
      dot_span<Math, false>(args, b, 0, args.b.k, ahead, sums);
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
void dot(const ThinArgs& args) {
  // The sums may take half of the registers, and so may those of a segment and the totals together.
  constexpr int kFit = kLanes / kRows;
  constexpr int kWidth = kFit >= 8 ? 4 : kFit >= 2 ? 2 : 1;
  constexpr int kScaledWidth = kFit >= 8 ? 4 : kFit >= 4 ? 2 : 1;
  if (args.b_scales) return dot_rows<Math, kRows, kScaledWidth, true>(args);
  dot_rows<Math, kRows, kWidth, false>(args);
}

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

void finish(Sums sums, int64_t rows, int64_t columns, const Epilogue& source) {
  const Epilogue epilogue = source;
  with_float_type(epilogue.out_dtype, [&](auto tag) LOWP_INLINE_LAMBDA {
    constexpr DType kType = decltype(tag)::kType;
    for (int64_t row = 0; row < rows; ++row) {
      const float* sum = sums.data + row * sums.stride;
      const float row_scale = epilogue.row_scales[row];
      char* out = epilogue.out + row * epilogue.out_stride * size_of(kType);
      in_steps<kLanes>(columns, [&](int64_t at, int64_t count) LOWP_INLINE_LAMBDA {
        const Floats scale = load<Floats>(epilogue.column_scales + at) * row_scale;
        const Floats result = load<Floats>(sum + at) * scale + load<Floats>(epilogue.bias + at);
        store_floats<kType>(out + at * size_of(kType), result, count);
      });
    }
  });
}

}  // namespace
}  // namespace lowp
