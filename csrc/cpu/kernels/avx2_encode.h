// Float32 quotients to codes, 32 at a time.
#pragma once

#include "cpu/kernels/avx2_tables.h"
#include "cpu/kernels/codec_kernels.h"

namespace lowp {
namespace {

// Encoding, by an exponent's distance from zero. Mantissas are in sixteenths.
constexpr Table kHalfStep([](int distance) { return 8 >> hif8::mantissa_width(distance); });
constexpr Table kUpperBinade([](int distance) { return hif8::binade_code(distance); });
constexpr Table kLowerBinade([](int distance) { return hif8::binade_code(-distance); });

Words encode_chunk(const Ints (&quotients)[4], bool saturate) {
  __m256i signed_tops[2], exponents[2], mantissas[2];
  LOWP_UNROLL
  for (int i = 0; i < 2; ++i) {
    signed_tops[i] =
        _mm256_packs_epi32(__m256i(quotients[2 * i] >> 16), __m256i(quotients[2 * i + 1] >> 16));
    exponents[i] = __m256i(((Shorts(signed_tops[i]) >> 7) & 0xFF) - 127);
    mantissas[i] = __m256i((Shorts(signed_tops[i]) >> 3) & 0xF);
  }
  const Bytes zero = {};
  const Bytes sign = Bytes(_mm256_packs_epi16(signed_tops[0], signed_tops[1])) & -128;
  // Packing turns Inf's exponent into 127, so the wide lanes must tell it apart.
  const Bytes special = Bytes(_mm256_packs_epi16(__m256i(Shorts(exponents[0]) == 128),
                                                 __m256i(Shorts(exponents[1]) == 128)));
  Bytes exponent = lesser(Bytes(_mm256_packs_epi16(exponents[0], exponents[1])), zero + 16);
  Bytes mantissa = Bytes(_mm256_packs_epi16(mantissas[0], mantissas[1]));
  const Bytes nan = special & (mantissa > 0);

  mantissa += exponent < hif8::kMinNormalExponent ? zero + 8 : kHalfStep[magnitude_of(exponent)];
  const Bytes carry = (mantissa > 15) | (exponent == hif8::kMinExponent - 1);
  exponent -= carry;
  mantissa &= ~carry;

  const Bytes distance = magnitude_of(exponent);
  const auto halved = [](Bytes value) LOWP_INLINE_LAMBDA { return Bytes(Shorts(value) >> 1) & 7; };
  mantissa = halved(mantissa);
  mantissa = distance > 3 ? halved(mantissa) : mantissa;
  mantissa = distance > 7 ? halved(mantissa) : mantissa;
  Bytes code = (exponent < 0 ? kLowerBinade[distance] : kUpperBinade[distance]) | mantissa;
  code = exponent < hif8::kMinNormalExponent ? greater(exponent + 23, zero) : code;
  const Bytes overflow = (exponent > hif8::kMaxExponent) | (code == hif8::kInf);
  const Bytes largest = Bytes(_mm256_set1_epi8(saturate ? hif8::kMax : hif8::kInf)) | (special & 1);
  code = Bytes(_mm256_blendv_epi8(__m256i(code), __m256i(largest), __m256i(overflow)));
  code = ((code | (sign & (code > 0))) & ~nan) | (nan & -128);
  // Undoes the packs, which work within 128-bit halves.
  return Words(_mm256_permutevar8x32_epi32(__m256i(code), __m256i(Ints{0, 4, 1, 5, 2, 6, 3, 7})));
}

constexpr CodecKernels kAvx2Codec = kCodec;

}  // namespace
}  // namespace lowp
