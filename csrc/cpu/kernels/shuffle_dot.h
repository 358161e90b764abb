// The dot kernel's loops on the shuffle tiers. They decode a step ahead of using the values, as the
// whole chain is too long for the processor to overlap.
#pragma once

#include "cpu/kernels/dot_kernel.h"
#include "cpu/kernels/shuffle_halves.h"

namespace lowp {
namespace {

// Adds a register of codes from row w of b, with its one scale. `values(i)` gives quarter i.
template <int kRows, int kWidth, class Values>
LOWP_INLINE void add_register(const ThinArgs& args, const LaneScales& scales, const Rows<kWidth>& b,
                              int w, uint64_t chunk, Values values, Floats (&sums)[kRows][kWidth]) {
  const float* scale = b.scales[w] + scales.windows[chunk];
  prefetch(reinterpret_cast<const char*>(scale), b.scales_ahead);
  Floats partial[kRows] = {};
  LOWP_UNROLL
  for (int i = 0; i < 4; ++i) {
    const Floats quarter = values(i);
    LOWP_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats row = load<Floats>(args.a + r * args.a_stride + chunk * kChunk + i * kLanes);
      partial[r] = i == 0 ? row * quarter : add_product(partial[r], row, quarter);
    }
  }
  LOWP_UNROLL
  for (int r = 0; r < kRows; ++r) sums[r][w] = add_product(sums[r][w], partial[r], splat(*scale));
}

// `values_at(w, i)` gives quarter i of the register of codes from row w of b.
template <DotScales kScales, int kRows, int kWidth, class Values>
LOWP_INLINE void multiply_chunk(const ThinArgs& args, const LaneScales& scales,
                                const Rows<kWidth>& b, uint64_t chunk, Values values_at,
                                Floats (&sums)[kRows][kWidth]) {
  if constexpr (kScales == DotScales::kRegistersOfB) {
    LOWP_UNROLL
    for (int w = 0; w < kWidth; ++w) {
      const auto quarter = [&](int i) LOWP_INLINE_LAMBDA { return values_at(w, i); };
      add_register(args, scales, b, w, chunk, quarter, sums);
    }
    return;
  }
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
      values[w] = values_at(w, i);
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

template <class ToHalves, DotScales kScales, int kRows>
class HalfDotLoop {
 public:
  static constexpr int kWidth = kLanes / kRows >= 4 ? 4 : 2;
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
      const auto values = [&](int w, int i) LOWP_INLINE_LAMBDA { return current[w][i]; };
      multiply_chunk<kScales>(args, scales, b, chunk, values, sums);
      Halves* const used = current;
      current = next, next = used;
    }
    return mended;
  }

  bool mends_often_ = false;  // in the rows before
};

template <DotScales kScales, int kRows>
class OtherDotLoop {
 public:
  static constexpr int kWidth = HalfDotLoop<HalfDecoder, kScales, kRows>::kWidth;

  LOWP_INLINE void run(const OtherDecoder& decoder, const ThinArgs& args, const LaneScales& scales,
                       Rows<kWidth>& b, int64_t chunks, Floats (&sums)[kRows][kWidth]) {
    if (args.b.dtype == DType::kE4m3) return e4m3_.run(decoder, args, scales, b, chunks, sums);
    if (args.b.dtype == DType::kE5m2) return e5m2_.run(decoder, args, scales, b, chunks, sums);
    add_integers(args, scales, b, chunks, sums);
  }

 private:
  // From memory, one instruction spreads the codes over the lanes.
  static LOWP_INLINE void add_integers(const ThinArgs& args, const LaneScales& scales,
                                       const Rows<kWidth>& b, uint64_t chunks,
                                       Floats (&sums)[kRows][kWidth]) {
    for (uint64_t chunk = 0; chunk < chunks; ++chunk) {
      const int64_t ahead = b.ahead_of(chunk, args.b);
      LOWP_UNROLL
      for (int w = 0; w < kWidth; ++w) prefetch</*kIntoL1=*/kRows <= 2>(b.codes[w], ahead);
      const auto values = [&](int w, int i) LOWP_INLINE_LAMBDA {
        const __m128i codes =
            load_prefix<__m128i>(b.codes[w] + chunk * kChunk + i * kLanes, kLanes);
        return Floats(LOWP_MM(cvtepi32_ps)(LOWP_MM(cvtepi8_epi32)(codes)));
      };
      multiply_chunk<kScales>(args, scales, b, chunk, values, sums);
    }
  }

  HalfDotLoop<E4m3HalfDecoder, kScales, kRows> e4m3_;
  HalfDotLoop<E5m2HalfDecoder, kScales, kRows> e5m2_;
};

template <class Math, DotScales kScales, int kRows>
class DotLoop<Math, Hif8Decoder, kScales, kRows> : public HalfDotLoop<HalfDecoder, kScales, kRows> {
};

// With a scale for each lane, the other formats gain nothing over the plain loop.
template <class Math, int kRows>
class DotLoop<Math, OtherDecoder, DotScales::kNone, kRows>
    : public OtherDotLoop<DotScales::kNone, kRows> {};
template <class Math, int kRows>
class DotLoop<Math, OtherDecoder, DotScales::kRegistersOfB, kRows>
    : public OtherDotLoop<DotScales::kRegistersOfB, kRows> {};

}  // namespace
}  // namespace lowp
