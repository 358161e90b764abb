// Float32 quotients to codes, 16 at a time. Each rounding adds something to the top seven bits of
// the mantissa, and truncates.
#pragma once

#include "cpu/kernels/codec_kernels.h"
#include "cpu/kernels/neon_tables.h"

namespace lowp {
namespace {

// Tables go by binade. The first stands for all that round to zero, and the last for all that
// overflow.
constexpr int kLowestExponent = hif8::kMinExponent - 2, kBelowSmallest = hif8::kMinExponent - 1;
constexpr int kLastBinade = hif8::kMaxExponent + 1 - kLowestExponent;

template <class Entry>
constexpr Table<48> by_binade(Entry entry) {
  return Table<48>([=](int binade) { return entry(kLowestExponent + binade); });
}

constexpr Table<48> kFirstCode = by_binade([](int exponent) {
  if (exponent > hif8::kMaxExponent) return hif8::kInf;
  return exponent < hif8::kMinExponent ? uint8_t(0) : hif8::binade_code(exponent);
});
constexpr Table<48> kToWidth =
    by_binade([](int exponent) { return hif8::mantissa_width(exponent) - 7; });

// What to add, in 128ths, so that rounding goes up from `quarters` of a step. The central binades
// always round to nearest. Below the smallest value, a step is twice the binade.
constexpr Table<48> up_from(int quarters) {
  return by_binade([=](int exponent) {
    const int width = hif8::mantissa_width(exponent);
    if (exponent == kBelowSmallest) return quarters <= 2 ? 128 : 64 * (4 - quarters);
    return (32 >> width) * (width == 3 ? 2 : 4 - quarters);
  });
}
constexpr Table<48> kUpFrom[] = {up_from(0), up_from(1), up_from(2), up_from(3), up_from(4)};

// The top halves of 16 floats, taken apart.
struct Fields {
  Bytes top, mantissa, exponent, binade;

  LOWP_INLINE Fields(HalfWords first, HalfWords second) : top(high_bytes(first, second)) {
    const Bytes low = low_bytes(first, second);
    mantissa = low & 0x7F;
    exponent = vsliq_n_u8(low >> 7, top, 1);
    binade = vminq_u8(vqsubq_u8(exponent, bytes_of(127 + kLowestExponent)), bytes_of(kLastBinade));
  }
  LOWP_INLINE explicit Fields(const Ints (&bits)[4])
      : Fields(high_halves(bits[0], bits[1]), high_halves(bits[2], bits[3])) {}

  // The code of the magnitude. A carry moves to the next binade, and leaves no mantissa.
  LOWP_INLINE Bytes truncated_after(Bytes added) const {
    const Bytes sum = mantissa + added;
    return kFirstCode[vsraq_n_u8(binade, sum, 7)] + shifted(sum & 0x7F, kToWidth[binade]);
  }
};

// Zero has no sign.
LOWP_INLINE Bytes with_sign(Bytes codes, Bytes of) {
  return vbslq_u8(bytes_of(hif8::kSign), vtstq_u8(codes, codes) & of, codes);
}

LOWP_INLINE Words codes_of(const Fields& q, Bytes added, bool saturate) {
  const Bytes special = vceqq_u8(q.exponent, bytes_of(0xFF));
  Bytes codes = q.truncated_after(added);
  codes += vceqq_u8(codes, special | bytes_of(saturate ? hif8::kInf : 0xFF));  // Inf - 1 is kMax
  const Bytes nan = vtstq_u8(special, q.mantissa);
  return Words(vbslq_u8(nan, bytes_of(hif8::kNan), with_sign(codes, q.top)));
}

Words encode_chunk(const Ints (&quotients)[4], bool saturate) {
  const Fields q(quotients);
  return codes_of(q, kUpFrom[2][q.binade], saturate);
}

// Shifts a mantissa until only the dropped bits are left. Below the smallest value, the hidden bit
// is one of them.
constexpr Table<48> kToDropped = by_binade(
    [](int exponent) { return exponent == kBelowSmallest ? -1 : hif8::mantissa_width(exponent); });

// Whether hybrid rounding takes each quotient of a float32 up.
LOWP_INLINE Bytes reach_threshold(const Ints (&quotients)[4], Bytes binade) {
  const Bytes counts = kToDropped[binade];
  HalfWords up[2];
  LOWP_UNROLL
  for (int i = 0; i < 2; ++i) {
    const uint32x4_t a = uint32x4_t(quotients[2 * i]), b = uint32x4_t(quotients[2 * i + 1]);
    const HalfWords count = HalfWords(i ? vzip2q_u8(counts, counts) : vzip1q_u8(counts, counts));
    const HalfWords mantissa = vshrn_high_n_u32(vshrn_n_u32(a, 7), b, 7);
    const HalfWords dropped = vshlq_u16(mantissa, int16x8_t(count)) | (count & 0x8000);
    const HalfWords threshold = low_halves(a, b) << 2;
    up[i] = vcgeq_u16(dropped, threshold | vceqzq_u16(threshold) << 15);
  }
  return low_bytes(up[0], up[1]);
}

// Which of a mantissa's top three bits a binade drops.
constexpr Table<48> kDroppedOfThree =
    by_binade([](int exponent) { return 0x70 >> hif8::mantissa_width(exponent) & 0x70; });

// Rounds to three bits, and then, as bytes, to fewer. That equals rounding once.
class NeonMomentEncoder {
 public:
  LOWP_INLINE explicit NeonMomentEncoder(uint32_t turn)
      : high_((Bytes{0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7} + bytes_of(turn)) << 4) {}

  template <bool kIsRoot>
  LOWP_INLINE Words encode(const Floats (&quotients)[4], const Ints (&low)[4]) const {
    constexpr uint16_t kTarget = hif8::power_of_two(3) >> 16 | 0x70;
    HalfWords tops[2], sizes[2];
    LOWP_UNROLL
    for (int i = 0; i < 2; ++i) {
      tops[i] = high_halves(Ints(quotients[2 * i]) + low[2 * i],
                            Ints(quotients[2 * i + 1]) + low[2 * i + 1]);
      sizes[i] = vminq_u16(kIsRoot ? tops[i] : tops[i] & 0x7FFF, vdupq_n_u16(kTarget));
    }
    const Fields q(sizes[0], sizes[1]);
    const Bytes codes = q.truncated_after(high_ & kDroppedOfThree[q.binade]);
    if (kIsRoot) return Words(vmaxq_u8(codes, bytes_of(1)));
    return Words(with_sign(codes, high_bytes(tops[0], tops[1])));
  }

 private:
  Bytes high_;  // in 128ths
};

// Ties to even. The inputs are products, whose NaNs are quiet, so those need only be cut short.
LOWP_INLINE HalfWords to_bfloat16(Floats a, Floats b) {
  const HalfWords kept = high_halves(a, b), half = vdupq_n_u16(0x8000);
  const HalfWords up = vcgtq_u16(low_halves(a, b) | (kept & 1), half);
  return kept - (up & vcltq_u16(kept + kept, vdupq_n_u16(0xFF00)));
}

struct OneScale {
  Floats scale;
  LOWP_INLINE Floats at(int64_t, int64_t) const { return scale; }
};

struct NeonCodec : PlainCodec {
  using FiniteMomentEncoder = NeonMomentEncoder;

  static bool encode(const Band& band, float scale, EncodeMode mode) {
    with_float_type(band.dtype, [&](auto tag) {
      constexpr DType kType = decltype(tag)::kType;
      const auto part = mode.hybrid ? encode_part<NeonCodec, kType, true, OneScale>
                                    : encode_part<NeonCodec, kType, false, OneScale>;
      part(band, {splat(scale)}, mode.saturate);
    });
    return true;
  }
  template <DType kType>
  static bool decode(const Band& band, float scale) {
    decode_part<NeonCodec, kType>(band, OneScale{splat(scale)});
    return true;
  }

  template <DType kType>
  static LOWP_INLINE Floats load_floats(const char* x, int64_t count) {
    if constexpr (kType == DType::kFloat32) return Floats(load_bytes(x, 4 * count));
    const uint16x4_t halves = load_prefix<uint16x4_t>(x, 2 * count);
    if constexpr (kType == DType::kBFloat16) return Floats(vshll_n_u16(halves, 16));
    return Floats(vcvt_f32_f16(vreinterpret_f16_u16(halves)));
  }

  template <DType kType>
  static LOWP_INLINE void store_chunk(char* out, const Floats (&values)[4], int64_t count) {
    if constexpr (kType == DType::kFloat32)
      return PlainCodec::store_chunk<kType>(out, values, count);
    LOWP_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Floats a = values[2 * i], b = values[2 * i + 1];
      const Words halves = kType == DType::kBFloat16 ? Words(to_bfloat16(a, b))
                                                     : Words(vcvt_high_f16_f32(vcvt_f16_f32(a), b));
      store_bytes(out + i * kChunk, halves, 2 * count - i * kChunk);
    }
  }

  template <DType kType>
  static LOWP_INLINE Words encode_hybrid(Ints (&quotients)[4], const Words (&sources)[4],
                                         bool saturate) {
    const Fields q(quotients);
    const auto either = [&](Bytes condition, int then, int otherwise) LOWP_INLINE_LAMBDA {
      const Bytes added =
          vbslq_u8(condition, kUpFrom[then][q.binade], kUpFrom[otherwise][q.binade]);
      return codes_of(q, added, saturate);
    };
    if constexpr (kType == DType::kFloat32)
      return either(reach_threshold(quotients, q.binade), 0, 4);
    const Bytes last =
        low_bytes(low_halves(sources[0], sources[1]), low_halves(sources[2], sources[3]));
    return either(vtstq_u8(last, bytes_of(1)), 3, 1);
  }
};

}  // namespace
}  // namespace lowp
