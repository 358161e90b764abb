// Float32 quotients to codes, a register of codes at a time.
#pragma once

#include "cpu/kernels/codec_kernels.h"
#include "cpu/kernels/shuffle_decode.h"

namespace lowp {
namespace {

typedef uint16_t HalfWords __attribute__((vector_size(kChunk)));

// Byte i of each word of four registers, in an order that `codes_of` undoes.
struct Planes {
  Bytes byte[4];

  template <class Vector>
  LOWP_INLINE explicit Planes(const Vector (&words)[4]) {
    Register sorted[4];
    LOWP_UNROLL
    for (int i = 0; i < 4; ++i) sorted[i] = Register(transpose_bytes(Words(words[i])));
    const Register low[2] = {LOWP_MM(unpacklo_epi32)(sorted[0], sorted[1]),
                             LOWP_MM(unpacklo_epi32)(sorted[2], sorted[3])};
    const Register high[2] = {LOWP_MM(unpackhi_epi32)(sorted[0], sorted[1]),
                              LOWP_MM(unpackhi_epi32)(sorted[2], sorted[3])};
    byte[0] = Bytes(LOWP_MM(unpacklo_epi64)(low[0], low[1]));
    byte[1] = Bytes(LOWP_MM(unpackhi_epi64)(low[0], low[1]));
    byte[2] = Bytes(LOWP_MM(unpacklo_epi64)(high[0], high[1]));
    byte[3] = Bytes(LOWP_MM(unpackhi_epi64)(high[0], high[1]));
  }
};

struct Quotients : Planes {
  static constexpr int8_t kLowest = hif8::kMinExponent - 2;  // this and all below round to zero
  Bytes special, exponent, mantissa;                         // the mantissa is in 128ths
  Bytes distance;  // of the exponent from zero, as an index. From 16 on it looks up a 0.

  LOWP_INLINE explicit Quotients(const Ints (&quotients)[4]) : Planes(quotients) {
    const UnsignedBytes biased = UnsignedBytes(plus(byte[3], byte[3])) - UnsignedBytes(byte[2] < 0);
    const UnsignedBytes zero = {};
    special = biased == 255;
    exponent = Bytes(lesser(greater(biased, zero + uint8_t(127 + kLowest)), zero + 143) - 127);
    mantissa = byte[2] & 127;
    distance = plus(magnitude_of(exponent), Bytes(zero + 0x70));
  }
  LOWP_INLINE Bytes below_smallest() const { return exponent == int8_t(kLowest + 1); }
};

// The top three bits of a mantissa are cut to its width, and marked with that, to look up its
// value.
constexpr Table kWidthMask([](int distance) {
  return 7 << (3 - hif8::mantissa_width(distance)) & 7;
});
constexpr Table kWidthMark([](int distance) { return distance < 4 ? 0 : distance < 8 ? 8 : 9; });
constexpr Table kMantissa([](int at) { return at < 8 ? at : at % 8 >> (1 + at % 2); });
constexpr Table kUpperBinade([](int exponent) { return hif8::binade_code(exponent); });
constexpr Table kLowerBinade([](int at) { return hif8::binade_code(at - 16); });

// Truncates `rounded`, a mantissa whose top bit carries into the exponent.
LOWP_INLINE Words codes_of(const Quotients& q, Bytes rounded, bool saturate) {
  const Bytes zero = {};
  const Bytes exponent = q.exponent - (rounded < 0);
  const Bytes top_bits = Bytes(Shorts(rounded) >> 4);
  const Bytes mantissa = kMantissa[(top_bits & kWidthMask[q.distance]) | kWidthMark[q.distance]];
  Bytes code =
      where_negative(exponent, kLowerBinade[exponent + 16], kUpperBinade[exponent]) | mantissa;
  code = greater(code, lesser(exponent + 23, zero + 7));  // the values with no mantissa
  const Bytes too_large = 15 - exponent - mantissa;       // negative also for Inf and NaN
  if (__builtin_expect(any_negative(too_large), 0)) {
    const Bytes largest =
        Bytes(LOWP_MM(set1_epi8)(saturate ? hif8::kMax : hif8::kInf)) | (q.special & 1);
    code = with_sign(where_negative(too_large, largest, code), q.byte[3]);
    code = where_negative(q.special & plus(q.mantissa, q.mantissa), zero + -128, code);
  } else {
    code = with_sign(code, q.byte[3]);
  }
  return transpose_words<kLanes / 4>(Words(code));
}

// In 128ths, less that of a binade with no mantissa.
constexpr Table kHalfStep([](int distance) { return (64 >> hif8::mantissa_width(distance)) - 64; });

Words encode_chunk(const Ints (&quotients)[4], bool saturate) {
  const Quotients q(quotients);
  return codes_of(q, plus(q.mantissa, kHalfStep[q.distance] + 64) | q.below_smallest(), saturate);
}

// What hybrid rounding adds to a mantissa. The central binades round to nearest either way.
constexpr Table kToGoDown([](int distance) { return distance < 4 ? 8 : 0; });
constexpr Table kToGoUp([](int distance) {
  return (distance < 4 ? 8 : 128 >> hif8::mantissa_width(distance)) - 128;
});
// Shifts bits 23 to 8 of a quotient until only the dropped ones are left, less that factor at width
// 0.
constexpr Table kDropFactor([](int distance) { return (2 << hif8::mantissa_width(distance)) - 2; });
constexpr Table kBit7([](int distance) { return hif8::mantissa_width(distance) == 2 ? 4 : 0; });

// A finite moment's rank is a byte: its binade, counted from 2^-23, and the top three bits of its
// mantissa. Each four binades have one width.
constexpr int width_of_four(int at) { return hif8::mantissa_width(4 * at - 23); }
constexpr Table kDroppedOfFour([](int at) { return 7 >> width_of_four(at); });
constexpr Table kMarkOfFour([](int at) {
  return width_of_four(at) == 3 ? 0 : width_of_four(at) == 2 ? 8 : 9;
});
constexpr Table kFirstBinades([](int at) { return hif8::binade_code(at - 23); });
constexpr Table kLastBinades([](int at) { return hif8::binade_code(at - 7); });

// Rounds to three bits, and then, as bytes, to fewer. That equals rounding once.
class ShuffleMomentEncoder {
 public:
  LOWP_INLINE explicit ShuffleMomentEncoder(uint32_t turn)
      : high_(Bytes((lane_numbers() / 4 * 4 + turn % 8) * 0x01010101 + 0x03020100)) {}

  template <bool kIsRoot>
  LOWP_INLINE Words encode(const Floats (&quotients)[4], const Ints (&low)[4]) const {
    constexpr int16_t kLowestTop = hif8::power_of_two(-23) >> 20;
    constexpr uint8_t kTargetRank = (hif8::power_of_two(3) >> 20 | 7) - kLowestTop;
    const auto top = [&](int i) LOWP_INLINE_LAMBDA {
      return Register((Ints(quotients[i]) + low[i]) >> 20);
    };
    Register pairs[2], ranks[2];
    LOWP_UNROLL
    for (int i = 0; i < 2; ++i) {
      pairs[i] = LOWP_MM(packs_epi32)(top(2 * i), top(2 * i + 1));
      ranks[i] = Register((kIsRoot ? Shorts(pairs[i]) : Shorts(pairs[i]) & 0x7FF) - kLowestTop);
    }
    const UnsignedBytes zero = {},
                        packed = UnsignedBytes(LOWP_MM(packus_epi16)(ranks[0], ranks[1]));
    Bytes rank = Bytes(lesser(kIsRoot ? greater(packed, zero + 8) : packed, zero + kTargetRank));
    const Bytes four = Bytes(Shorts(rank) >> 5) & 7, dropped = kDroppedOfFour[four];
    rank = plus(rank, high_ & dropped) & ~dropped;
    const Bytes binade = Bytes(Shorts(rank) >> 3) & 31;
    Bytes code = kFirstBinades[plus(binade, Bytes(zero + 0x70))] | kLastBinades[binade - 16] |
                 kMantissa[(rank & 7) | kMarkOfFour[four]];
    if (!kIsRoot) code = with_sign(code, Bytes(LOWP_MM(packs_epi16)(pairs[0], pairs[1])));
    return transpose_words<kLanes / 4>(Words(code));
  }

 private:
  Bytes high_;  // in the order that packing leaves
};

struct ShuffleCodec : PlainCodec {
  using LineReader = ShuffleLineReader;
  using FiniteMomentEncoder = ShuffleMomentEncoder;

  template <DType kType>
  static LOWP_INLINE Words encode_hybrid(Ints (&quotients)[4], const Words (&sources)[4],
                                         bool saturate) {
    const Quotients q(quotients);
    const Bytes zero = {};
    // Below the smallest value, the hidden bit is dropped too.
    const Bytes factor = kDropFactor[q.distance] + 2 + q.below_smallest(), top = q.byte[2] | -128;
    const Bytes last_bit = kBit7[q.distance] & (q.byte[0] < 0);
    Register up[2];
    LOWP_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto pair = [&](Bytes low, Bytes high)
                            LOWP_INLINE_LAMBDA { return HalfWords(interleave(half, low, high)); };
      HalfWords dropped = pair(q.byte[1], top) * pair(factor, zero), threshold;
      if constexpr (kType == DType::kFloat32) {
        dropped |= pair(last_bit, zero);
        threshold = pair(q.byte[0], q.byte[1]) << 2;
        threshold |= HalfWords(threshold == 0) << 15;
      } else {
        const Register x =
            LOWP_MM(packus_epi32)(Register(sources[2 * half]), Register(sources[2 * half + 1]));
        threshold = HalfWords(x) << 15 | 0x4000;
      }
      up[half] = Register(dropped >= threshold);
    }
    const Bytes added = where_negative(Bytes(LOWP_MM(packs_epi16)(up[0], up[1])),
                                       kToGoUp[q.distance] ^ -128, kToGoDown[q.distance]);
    return codes_of(q, plus(q.mantissa, added), saturate);
  }
};

}  // namespace
}  // namespace lowp
