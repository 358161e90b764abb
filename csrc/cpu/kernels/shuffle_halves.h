// 8-bit float codes to float16, which one instruction widens to float32.
#pragma once

#include "cpu/kernels/other_formats.h"
#include "cpu/kernels/shuffle_tables.h"

namespace lowp {
namespace {

// Every HiF8 value is a float16, whose two bytes take ten instructions to find. A code's bits 6 to
// 3 are its family. Within one, values rise with the rank: the low three bits, with those flipped
// that count an exponent downwards. For each rank, the high byte rises by a half, by one or by two,
// as the family has three, two or one bits of mantissa. Only the halves reach the low byte.
//
// That rule fails in three families, which are mended afterwards: 0 (zero, NaN and the values with
// no mantissa), 15 (below 2^-11, down to float16's subnormals) and 13 (from 2^12 to Inf).
namespace half {

constexpr int pattern_of(int bits) {
  const int exponent = (bits >> 23) - 127;
  if (exponent == 128) return bits >> 13 & 0x7FFF;
  if (exponent >= -14) return (exponent + 15) << 10 | (bits >> 13 & 0x3FF);
  return bits ? (0x400 | (bits >> 13 & 0x3FF)) >> (-14 - exponent) : 0;
}
constexpr int flip(int family) { return family >= 8 && (family & 2) ? (family >= 12 ? 6 : 4) : 0; }
constexpr int pattern(int family, int rank) {
  return pattern_of(hif8::decode(family << 3 | (rank ^ flip(family))));
}

// A code's index is its rank, plus 8 for one bit of mantissa, or plus 128, which looks up zeros,
// for two. Bits 6 to 4 are spare. By the index, this is added to the high byte along with the rank.
constexpr int kOneBitOffset = 110;  // makes `base` negative for families 13 and 15
constexpr int rise(int index) {
  const int rank = index & 7;
  return index & 128 ? 0 : index & 8 ? rank + kOneBitOffset : rank / 2 - rank;
}
constexpr int low_byte(int index) { return (index & 9) == 1 ? 128 : 0; }

// The indices to be mended follow each other from that of Inf. They are 17, so the last shares the
// first one's entry, and family 15 starts too low by as much as Inf does.
constexpr int kFirstMended = 0x6F;
constexpr int mended_family(int index) { return index < 0x70 ? 13 : index < 0x78 ? 0 : 15; }

// What is added to the code, once that is XORed with its family's first index.
constexpr int8_t base(int family, int first_index) {
  const int first_high = family == 15 ? -2 : pattern(family, 0) >> 8;
  return int8_t(first_high - (family << 3 ^ first_index) - rise(first_index));
}

// The spare bits keep `base` from being negative elsewhere, so its sign says what needs mending.
constexpr int first_index(int family) {
  for (int index = kFirstMended & ~7; index < 128; index += 8) {
    if (family == mended_family(index)) return index;
  }
  int index = family < 8 ? 0 : family < 12 ? 128 : 8;
  while (base(family, index) < 0) index += 16;
  return index;
}

constexpr int mend(int byte, int at) {
  const int index = kFirstMended + at, family = mended_family(index), first = first_index(family);
  const int high = (family << 3 ^ index) + base(family, first) + rise(index);
  return byte ? (pattern(family, index & 7) >> 8) - high
              : pattern(family, index & 7) - low_byte(index);
}

constexpr Table kControl([](int family) { return first_index(family) | flip(family); });
constexpr Table kBase([](int family) { return base(family, first_index(family)); });
constexpr Table kRise(rise), kLow(low_byte);
constexpr Table kMendHigh([](int at) { return mend(1, at); });
constexpr Table kMendLow([](int at) { return mend(0, at); });

}  // namespace half

// A register of codes, decoded into memory: from there, widening takes half the work.
struct Halves {
  Register pairs[2];

  LOWP_INLINE void store(Bytes low, Bytes high) {
    *this = {{interleave(0, low, high), interleave(1, low, high)}};
    asm("" : "+m"(*this));
  }
  LOWP_INLINE Floats operator[](int i) const { return widen(pairs, i); }
};

class HalfDecoder {
 public:
  // Returns whether any code needed mending. That takes seven more instructions, which cost less
  // than a branch that is often mispredicted.
  template <bool kAlwaysMend>
  LOWP_INLINE bool decode(Words words, Halves& halves) const {
    const Bytes codes = kept(Bytes(in_widening_order(words)));
    const Bytes top = codes & top_bits_, family = Bytes(Words(top) >> 3);  // look-ups skip the sign
    const Bytes ranked = codes ^ half::kControl[family], index = ranked ^ top;
    const Bytes base = half::kBase[family];
    Bytes low = half::kLow[index], high = plus(plus(ranked, base), half::kRise[index]);
    const bool needs_mending = any_negative(base);
    if (kAlwaysMend || __builtin_expect(needs_mending, 0)) {
      const Bytes at = Bytes(LOWP_MM(subs_epi8)(Register(index), Register(first_mended_)));
      low = plus(low, half::kMendLow[at]);
      high = plus(high, half::kMendHigh[at]) | (codes == nan_);
    }
    halves.store(low, high);
    return needs_mending;
  }

 private:
  Bytes top_bits_ = kept(Bytes{} - 8), nan_ = kept(Bytes{} + int8_t(hif8::kNan));
  Bytes first_mended_ = kept(Bytes{} + int8_t(half::kFirstMended));
};

// An e4m3 code is a float16 with another bias, except for its subnormals and NaN.
namespace e4m3 {

constexpr int kBias = (15 - 7) << 2;  // in the high byte

// By the low four bits of `rarity` below.
constexpr int mend(int byte, int at) {
  const int magnitude = at ? at & 7 : 0x7F;
  const int plain = (magnitude << 7) + (kBias << 8);
  return (half::pattern_of(magnitude_bits(DType::kE4m3, magnitude)) ^ plain) >> 8 * byte;
}

constexpr Table kLow([](int magnitude) { return magnitude << 7; });
constexpr Table kMendHigh([](int at) { return mend(1, at); });
constexpr Table kMendLow([](int at) { return mend(0, at); });

}  // namespace e4m3

// As HalfDecoder.
class E4m3HalfDecoder {
 public:
  template <bool kAlwaysMend>
  LOWP_INLINE bool decode(Words words, Halves& halves) const {
    const Bytes codes = kept(Bytes(in_widening_order(words))), magnitudes = codes & low_bits_;
    Bytes low = e4m3::kLow[magnitudes];
    Bytes high = Bytes(LOWP_MM(avg_epu8)(Register(magnitudes), Register(twice_bias_)));
    // -128 for NaN, -8 to -1 for the subnormals, and not negative for the rest.
    const Bytes rarity =
        Bytes(LOWP_MM(subs_epi8)(Register(plus(magnitudes, one_)), Register(nine_)));
    const bool needs_mending = any_negative(rarity);
    if (kAlwaysMend || __builtin_expect(needs_mending, 0)) {
      const Bytes at = rarity ^ ~low_bits_;
      low ^= e4m3::kMendLow[at];
      high ^= e4m3::kMendHigh[at];
    }
    halves.store(low, high | (codes ^ magnitudes));
    return needs_mending;
  }

 private:
  Bytes low_bits_ = kept(Bytes{} + 0x7F), one_ = kept(Bytes{} + 1), nine_ = kept(Bytes{} + 9);
  Bytes twice_bias_ = kept(Bytes{} + (2 * e4m3::kBias - 1));  // the average rounds up
};

// An e5m2 code is a float16's high byte.
struct E5m2HalfDecoder {
  template <bool kAlwaysMend>
  LOWP_INLINE bool decode(Words words, Halves& halves) const {
    halves.store(Bytes{}, Bytes(in_widening_order(words)));
    return false;
  }
};

// Byte i of each word goes to quarter i of the register.
LOWP_INLINE Words in_quad_order(Words codes) {
  return transpose_words<kLanes / 4>(transpose_bytes(codes));
}

}  // namespace
}  // namespace lowp
