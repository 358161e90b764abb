// Floats to int8, e4m3 or e5m2, 16 at a time, by the rules of other_encode.h.
#pragma once

#include "cpu/kernels/neon_encode.h"

namespace lowp {
namespace {

// The conversion rounds to even and takes NaN to 0, and each narrowing saturates.
LOWP_INLINE Bytes to_int8(const Ints (&quotients)[4]) {
  const auto pair = [&](int i) LOWP_INLINE_LAMBDA {
    return vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(Floats(quotients[i]))),
                           vcvtnq_s32_f32(Floats(quotients[i + 1])));
  };
  return Bytes(vqmovn_high_s16(vqmovn_s16(pair(0)), pair(2)));
}

LOWP_INLINE Bytes to_float8(const Floats (&values)[4], const Ints (&quotients)[4], bool is_e4m3) {
  const int width = is_e4m3 ? 3 : 2;
  const Bytes lowest = bytes_of(127 + (is_e4m3 ? -6 : -14)), one = bytes_of(1);
  const Fields q(quotients);
  const HalfWords rest[2] = {low_halves(quotients[0], quotients[1]),
                             low_halves(quotients[2], quotients[3])};
  const Bytes sticky = vminq_u8(vpmaxq_u8(Bytes(rest[0]), Bytes(rest[1])), one);
  const Bytes significand = q.mantissa | 0x80 | sticky;
  const Bytes count = bytes_of(width - 7) - vqsubq_u8(lowest, q.exponent);
  // The shift rounds ties up, so an even result first loses one.
  const Bytes steps =
      vrshlq_u8(significand - (~shifted(significand, count) & one), int8x16_t(count));
  const Bytes first = vqshlq_u8(vqsubq_u8(q.exponent, lowest), vdupq_n_s8(width));
  Bytes codes = vminq_u8(vqaddq_u8(first, steps), bytes_of(is_e4m3 ? 0x7E : 0x7B));
  codes |= vtstq_u8(vceqq_u8(q.exponent, bytes_of(0xFF)), q.mantissa);  // NaN
  codes = vbslq_u8(bytes_of(0x80), q.top, codes);
  if (is_e4m3) return codes;

  // Only an infinite input gives Inf. A quotient that overflows saturates.
  const auto infinite = [&](int i) LOWP_INLINE_LAMBDA {
    const Floats infinity = Floats(splat(hif8::kFloatInf));
    return low_halves(vcageq_f32(values[i], infinity), vcageq_f32(values[i + 1], infinity));
  };
  const Bytes top =
      high_bytes(high_halves(values[0], values[1]), high_halves(values[2], values[3]));
  return vbslq_u8(low_bytes(infinite(0), infinite(2)), top & 0xFC, codes);
}

template <DType kType, class Scales>
void cast_part(const Band band, Scales scales, DType codes) {
  for (int64_t row = 0; row < band.rows; ++row) {
    const char* in = band.in.data + row * band.in.stride;
    char* out = band.out.data + row * band.out.stride;
    in_steps<kChunk>(band.line.size, [&](int64_t start, int64_t count) LOWP_INLINE_LAMBDA {
      Floats values[4];
      Ints quotients[4];
      LOWP_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int64_t at = start + i * kLanes, left = count - i * kLanes;
        values[i] = NeonCodec::load_floats<kType>(in + at * size_of(kType), left);
        quotients[i] = Ints(values[i] / scales.at(at, left));
      }
      const Bytes bytes = codes == DType::kInt8
                              ? to_int8(quotients)
                              : to_float8(values, quotients, codes == DType::kE4m3);
      store_bytes(out + start, Words(bytes), count);
    });
  }
}

void cast_band(const Band& band, const float* scales, DType codes) {
  with_float_type(band.dtype, [&](auto tag) {
    constexpr DType kType = decltype(tag)::kType;
    for_each_part<size_of(kType), 1>(
        band, scales, [&](const Band& part, auto own) { cast_part<kType>(part, own, codes); });
  });
}

}  // namespace
}  // namespace lowp
