// Float32 quotients to codes, 64 at a time.
#pragma once

#include "cpu/kernels/avx512_tables.h"

namespace lowp {
namespace {

// Encoding finds a value's rank among the 128 magnitudes: the rank of its binade's first value plus
// its rounded mantissa. A carry into the next binade then needs no special case.
constexpr int kLowestExponent = hif8::kMinExponent - 2;  // this and all below round to zero
constexpr int kBinades = hif8::kMaxExponent + 1 - kLowestExponent;
constexpr int kInfRank = 127;

constexpr int first_rank(int exponent) {
  if (exponent < hif8::kMinExponent) return 0;
  int rank = 1;
  for (int below = hif8::kMinExponent; below < exponent; ++below) {
    rank += 1 << hif8::mantissa_width(below);
  }
  return rank;
}

// How a binade rounds: its mantissa width, or one of these.
constexpr int kBelowSmallest = 4, kAlwaysZero = 5;

// By a binade's kind and the top four mantissa bits: the steps up from its first value. Outside the
// central binades, rounding goes up from `quarters` of a step.
constexpr Table<128> steps_table(int quarters) {
  return Table<128>([=](int at) -> int {
    const int kind = at >> 4, sixteenths = at & 15;
    if (kind >= kBelowSmallest) return kind == kBelowSmallest && 2 + sixteenths / 8 >= quarters;
    const int step = 16 >> kind, threshold = kind == 3 ? 2 : quarters;
    return sixteenths / step + (4 * (sixteenths % step) >= threshold * step);
  });
}

constexpr Table<128> kNearestSteps = steps_table(2);
constexpr Table<64> kFirstRank([](int binade) { return first_rank(kLowestExponent + binade); });
constexpr Table<64> kKind([](int binade) {
  const int width = hif8::mantissa_width(kLowestExponent + binade);
  return (binade == 0 ? kAlwaysZero : binade == 1 ? kBelowSmallest : width) << 4;
});
constexpr Table<128> kCodeOfRank([](int rank) {
  int exponent = hif8::kMinExponent;
  while (first_rank(exponent + 1) <= rank) ++exponent;
  return rank == 0 ? 0 : hif8::binade_code(exponent) + rank - first_rank(exponent);
});

// `high` and `low` are the top two bytes of 64 floats.
LOWP_INLINE __m512i exponent_of(__m512i high, __m512i low) {
  return _mm512_add_epi8(high, high) | (_mm512_srli_epi16(low, 7) & bytes_of(1));
}

// `lowest` is the biased exponent that stands for kLowestExponent.
LOWP_INLINE __m512i binade_of(__m512i exponent, int lowest) {
  return _mm512_min_epu8(_mm512_subs_epu8(exponent, bytes_of(lowest)), bytes_of(kBinades));
}

LOWP_INLINE Words codes_of(__m512i high, __m512i binade, __m512i steps, __mmask64 finite,
                           __mmask64 nan, bool saturate) {
  __m512i rank = _mm512_add_epi8(kFirstRank[binade], steps);
  rank = _mm512_mask_min_epu8(bytes_of(kInfRank), finite, rank, bytes_of(kInfRank - saturate));
  const __m512i code = kCodeOfRank[rank] | (high & bytes_of(hif8::kSign));
  const __m512i one_zero = _mm512_maskz_mov_epi8(_mm512_test_epi8_mask(rank, rank), code);
  return Words(_mm512_mask_mov_epi8(one_zero, nan, bytes_of(hif8::kNan)));
}

// Byte 3 of each of 32 floats, then byte 2 of each.
constexpr Table<64> kTopBytes([](int at) { return at % 32 * 4 + 3 - at / 32; });

// steps_of(index) looks up a table of steps.
template <class Steps>
LOWP_INLINE Words encode_by_steps(const Ints (&quotients)[4], bool saturate, Steps steps_of) {
  const auto top_bytes = [&](int i) LOWP_INLINE_LAMBDA {
    return _mm512_permutex2var_epi8(__m512i(quotients[i]), kTopBytes.vector(),
                                    __m512i(quotients[i + 1]));
  };
  const __m512i first = top_bytes(0), second = top_bytes(2);
  const __m512i high = _mm512_shuffle_i64x2(first, second, 0x44);
  const __m512i low = _mm512_shuffle_i64x2(first, second, 0xEE);
  const __m512i exponent = exponent_of(high, low);
  const __m512i sixteenths = _mm512_srli_epi16(low, 3) & bytes_of(15);
  const __m512i binade = binade_of(exponent, 127 + kLowestExponent);
  const __mmask64 finite = _mm512_cmpneq_epi8_mask(exponent, bytes_of(0xFF));
  const __mmask64 nan = _mm512_mask_test_epi8_mask(~finite, sixteenths, sixteenths);
  return codes_of(high, binade, steps_of(kKind[binade] | sixteenths), finite, nan, saturate);
}

Words encode_chunk(const Ints (&quotients)[4], bool saturate) {
  return encode_by_steps(quotients, saturate,
                         [](__m512i index) LOWP_INLINE_LAMBDA { return kNearestSteps[index]; });
}

constexpr Table<128> kStepsUp = steps_table(0), kStepsDown = steps_table(4);
// By the last six bits of a biased exponent: the shift that leaves only the dropped bits. Below the
// smallest value, the hidden bit is one of them.
constexpr Table<64> kKeptBits([](int at) {
  const int exponent = (at + 32) % 64 + 96 - 127;
  return exponent == hif8::kMinExponent - 1 ? 8 : 9 + hif8::mantissa_width(exponent);
});

template <DType kType>
LOWP_INLINE Words encode_hybrid_chunk(const Ints (&quotients)[4], const Words (&sources)[4],
                                      bool saturate) {
  __mmask16 up[4];
  LOWP_UNROLL
  for (int i = 0; i < 4; ++i) {
    const Words bits = Words(quotients[i]);
    const Words kept = Words(
        _mm512_maskz_permutexvar_epi8(0x1111111111111111, __m512i(bits >> 23), kKeptBits.vector()));
    Words threshold = bits << 18;
    threshold = threshold == 0 ? splat(1u << 31) : threshold;
    if (kType != DType::kFloat32) threshold = sources[i] << 31 | 1u << 30;
    up[i] = _mm512_cmpge_epu32_mask(__m512i((bits | 1 << 23) << kept), __m512i(threshold));
  }
  const __mmask64 all =
      _mm512_kunpackd(_mm512_kunpackw(up[3], up[2]), _mm512_kunpackw(up[1], up[0]));
  return encode_by_steps(quotients, saturate, [=](__m512i index) LOWP_INLINE_LAMBDA {
    return _mm512_mask_blend_epi8(all, kStepsDown[index], kStepsUp[index]);
  });
}

}  // namespace
}  // namespace lowp
