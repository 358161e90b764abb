// The matmul's loops over codes on the shuffle tiers. They decode well ahead of using the
// values, as the whole chain is too long for the processor to overlap.
#pragma once

#include "cpu/kernels/axpy_kernel.h"
#include "cpu/kernels/dot_kernel.h"
#include "cpu/kernels/shuffle_halves.h"

namespace lowp {
namespace {

template <class ToHalves, DotScales kScales, int kRows, int kRowsOfB>
class HalfDotLoop {
 public:
  static constexpr int kWidth = kRowsOfB;
  typedef Floats Totals[kRows][kWidth];

  template <class Decoder>
  LOWP_INLINE void run(const Decoder&, const ThinArgs& args, const LaneScales& scales,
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
    const ToHalves decoder;
    Halves steps[2][kWidth], *current = steps[0], *next = steps[1];
    int64_t mended = 0;
    const auto decode = [&](uint64_t chunk, Halves* halves) LOWP_INLINE_LAMBDA {
      const int64_t ahead = b.ahead_of(chunk, args.b);
      LOWP_UNROLL
      for (int w = 0; w < kWidth; ++w) {
        prefetch</*kIntoL1=*/kRows <= 2>(b.codes[w], ahead);
        Words codes = load<Words>(b.codes[w] + chunk * kChunk);
        if (kScales == DotScales::kSumsOfB) codes = in_quad_order(codes);
        if (decoder.template decode<kAlwaysMend>(codes, halves[w])) ++mended;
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
    // From one pointer for the chunk, GCC 12 takes these loads through the stack.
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
        for (int w = 0; w < kWidth; ++w) {
          sums[r][w] = add_product(sums[r][w], row, values[w]);
        }
      }
    }
  }

  bool mends_often_ = false;  // in the rows before
};

template <class Math, DotScales kScales, int kRows>
class DotLoop<Math, Hif8Decoder, kScales, kRows>
    : public HalfDotLoop<HalfDecoder, kScales, kRows, kLanes / kRows >= 4 ? 4 : 2> {};

template <class Math, DotScales kScales, int kRows>
class DotLoop<Math, OtherDecoder, kScales, kRows> {
  typedef PlainDotLoop<Math, OtherDecoder, kScales, kRows> Plain;

 public:
  static constexpr int kWidth = Plain::kWidth;

  LOWP_INLINE void run(const OtherDecoder& decoder, const ThinArgs& args, const LaneScales& scales,
                       Rows<kWidth>& b, int64_t chunks, Floats (&sums)[kRows][kWidth]) {
    if constexpr (kRows <= 4 && kScales != DotScales::kValuesOfB) {
      if (args.b.dtype == DType::kE4m3) return e4m3_.run(decoder, args, scales, b, chunks, sums);
    }
    if constexpr (kScales == DotScales::kNone) {
      if (args.b.dtype == DType::kInt8) return add_integers(args, b, chunks, sums);
    }
    Plain().run(decoder, args, scales, b, chunks, sums);
  }

 private:
  // From memory, one instruction spreads the codes over the lanes.
  static LOWP_INLINE void add_integers(const ThinArgs& args, const Rows<kWidth>& b, uint64_t chunks,
                                       Floats (&sums)[kRows][kWidth]) {
    for (uint64_t chunk = 0; chunk < chunks; ++chunk) {
      const int64_t ahead = b.ahead_of(chunk, args.b);
      LOWP_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int64_t k = chunk * kChunk + i * kLanes;
        LOWP_UNROLL
        for (int w = 0; w < kWidth; ++w) {
          if (i == 0) prefetch</*kIntoL1=*/kRows <= 2>(b.codes[w], ahead);
          const __m128i codes = load_prefix<__m128i>(b.codes[w] + k, kLanes);
          const Floats values = LOWP_MM(cvtepi32_ps)(LOWP_MM(cvtepi8_epi32)(codes));
          LOWP_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const Floats row = load<Floats>(args.a + r * args.a_stride + k);
            sums[r][w] = add_product(sums[r][w], row, values);
          }
        }
      }
    }
  }

  HalfDotLoop<E4m3HalfDecoder, kScales, kRows, kWidth> e4m3_;
};

template <class Math, int kRows, int kBand>
LOWP_INLINE void axpy_column(const Hif8Decoder&, const ThinArgs& args, int64_t band, int64_t height,
                             int64_t column, int64_t count, RowPrefetcher& ahead) {
  const HalfDecoder decoder;
  Halves lines[kBand];
  for (int64_t k = 0; k < height; ++k) {
    ahead.advance<kChunk>();
    const Words codes = load_bytes(args.b.data + (band + k) * args.b.stride + column, count);
    decoder.decode</*kAlwaysMend=*/true>(codes, lines[k]);
  }
  constexpr int kVectors = 4 * kRows <= kLanes ? 4 : 2;  // the sums may take half of the registers
  LOWP_UNROLL
  for (int first = 0; first < 4; first += kVectors) {
    const auto sum_at = [&](int i) LOWP_INLINE_LAMBDA {
      return args.sums.data + i / kVectors * args.sums.stride + column +
             (first + i % kVectors) * kLanes;
    };
    Floats sums[kRows * kVectors];
    LOWP_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) sums[i] = load<Floats>(sum_at(i));
    for (int64_t k = 0; k < height; ++k) {
      LOWP_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        const Floats a = Floats(splat(args.a[i / kVectors * args.a_stride + band + k]));
        sums[i] = add_product(sums[i], a, lines[k][first + i % kVectors]);
      }
    }
    LOWP_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) store(sum_at(i), sums[i]);
  }
}

template <class Math>
LOWP_INLINE void store_transposed(const Hif8Decoder&, Words (&codes)[kLanes], uint32_t* target) {
  // These rounds transpose the bytes within each 128 bits.
  LOWP_UNROLL
  for (int round = 0; 1 << round < kLanes; ++round) {
    Words mixed[kLanes];
    LOWP_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      mixed[i] = Words(interleave(i % 2, Bytes(codes[i / 2]), Bytes(codes[(i + kLanes) / 2])));
    }
    LOWP_UNROLL
    for (int i = 0; i < kLanes; ++i) codes[i] = mixed[i];
  }
  const HalfDecoder decoder;
  Halves columns[kLanes];
  LOWP_UNROLL
  for (int i = 0; i < kLanes; ++i) decoder.decode</*kAlwaysMend=*/true>(codes[i], columns[i]);
  constexpr int kSideBySide = 16 / kLanes;  // values of K in 128 bits
  for (int i = 0; i < kLanes; ++i) {
    LOWP_UNROLL
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int k = quarter / kSideBySide * 16 + i * kSideBySide + quarter % kSideBySide;
      store(target + k * kLanes, columns[i][quarter]);
    }
  }
}

}  // namespace
}  // namespace lowp
