// AVX2 with FMA and F16C. The codec works on 32 bytes at a time with 16-entry shuffles, since
// gathers are slow on most of these processors.
#include <immintrin.h>

#define LOWP_LANES 8
#include "cpu/kernels/table.h"

namespace lowp {
namespace {

typedef int8_t Bytes __attribute__((vector_size(kChunk)));

struct Table {
  int8_t entries[kChunk] = {};  // 16 entries, once for each 128-bit half

  template <class Entry>
  constexpr explicit Table(Entry entry) {
    for (int i = 0; i < kChunk; ++i) entries[i] = int8_t(entry(i % 16));
  }
  LOWP_INLINE __m256i vector() const { return load<__m256i>(entries); }
  LOWP_INLINE Bytes operator[](Bytes index) const {
    return Bytes(_mm256_shuffle_epi8(vector(), __m256i(index)));
  }
};

LOWP_INLINE Bytes magnitude_of(Bytes value) { return Bytes(_mm256_abs_epi8(__m256i(value))); }

Words load_bytes(const char* source, int64_t bytes) { return load_prefix<Words>(source, bytes); }

void store_bytes(char* target, Words value, int64_t bytes) { store_prefix(target, value, bytes); }

LOWP_INLINE __m128i narrow(Words halves) {
  const __m256i wide = __m256i(halves);
  return _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
}

void store_uncached(char* target, Words value) { store(target, value); }

Words load_halves(const char* source, int64_t count) {
  return Words(_mm256_cvtepu16_epi32(load_prefix<__m128i>(source, 2 * count)));
}

void store_halves(char* target, Words value, int64_t count) {
  store_prefix(target, narrow(value), 2 * count);
}

Floats from_float16(Words halves) { return _mm256_cvtph_ps(narrow(halves)); }

Words to_float16(Floats values) {
  return Words(_mm256_cvtepu16_epi32(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)));
}

void transpose(Words (&rows)[kLanes]) {
  __m256i pairs[kLanes], quads[kLanes];
  LOWP_UNROLL
  for (int i = 0; i < kLanes; i += 2) {
    pairs[i] = _mm256_unpacklo_epi32(__m256i(rows[i]), __m256i(rows[i + 1]));
    pairs[i + 1] = _mm256_unpackhi_epi32(__m256i(rows[i]), __m256i(rows[i + 1]));
  }
  LOWP_UNROLL
  for (int i = 0; i < kLanes; i += 2) {
    const int from = i / 4 * 4 + i % 4 / 2;
    quads[i] = _mm256_unpacklo_epi64(pairs[from], pairs[from + 2]);
    quads[i + 1] = _mm256_unpackhi_epi64(pairs[from], pairs[from + 2]);
  }
  LOWP_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = Words(_mm256_permute2x128_si256(quads[i], quads[i + 4], 0x20));
    rows[i + 4] = Words(_mm256_permute2x128_si256(quads[i], quads[i + 4], 0x31));
  }
}

Floats add_pairs(Floats low, Floats high) {
  return Floats(_mm256_permute4x64_epi64(__m256i(_mm256_hadd_ps(low, high)), 0xD8));
}

int32_t max_lane(Ints values) {
  const __m256i wide = __m256i(values);
  __m128i most = _mm_max_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
  most = _mm_max_epi32(most, _mm_shuffle_epi32(most, 0x4E));
  return _mm_cvtsi128_si32(_mm_max_epi32(most, _mm_shuffle_epi32(most, 0xB1)));
}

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

// Decoding, by a code's bits 6 to 3. Within such a family the bfloat16 patterns rise evenly with
// the low three bits, once those that count an exponent downwards are flipped.
constexpr int family_flip(int family) {
  return family >= 8 && (family & 2) ? (family >= 12 ? 6 : 4) : 0;
}
constexpr int family_pattern(int family, int rank) {
  return hif8::decode(family << 3 | (rank ^ family_flip(family))) >> 16;
}
constexpr int family_step(int family) {
  return family_pattern(family, 2) - family_pattern(family, 1);
}
constexpr Table kFlip(family_flip);
constexpr Table kStep(family_step);
constexpr Table kFirstExponent([](int family) {
  return ((family_pattern(family, 1) - family_step(family)) >> 7) - 127;
});

// Moves byte i of each word to where decode_arranged takes values[i] from.
constexpr Table kFromQuads([](int at) { return at % 8 / 2 * 4 + at / 8 * 2 + at % 2; });
constexpr Table kFromRuns([](int at) { return (at / 8 * 2 + at % 2) * 4 + at % 8 / 2; });

LOWP_INLINE Shorts with_specials(Shorts patterns, Shorts codes) {
  patterns = (codes & 0x7F) == hif8::kInf ? (codes & 0x80) << 8 | 0x7F80 : patterns;
  return (codes & 0xFF) == hif8::kNan ? Shorts{} + 0x7FC0 : patterns;
}

LOWP_INLINE void decode_arranged(Bytes codes, Words (&values)[4]) {
  const Bytes zero = {};
  const Bytes family = Bytes(Shorts(codes) >> 3) & 15;
  const Bytes rank = (codes & 7) ^ kFlip[family];
  const Bytes step = kStep[family];
  const Bytes exponent = codes == 0 ? zero - 127 : kFirstExponent[family];
  const Bytes sign_and_bias = (codes & -128) | 0x3F;
  const bool rare = _mm256_movemask_epi8(__m256i((codes == -128) | ((codes & 0x7F) == hif8::kInf)));
  LOWP_UNROLL
  for (int half = 0; half < 2; ++half) {
    const auto pair = [&](Bytes low, Bytes high) LOWP_INLINE_LAMBDA {
      return half ? _mm256_unpackhi_epi8(__m256i(low), __m256i(high))
                  : _mm256_unpacklo_epi8(__m256i(low), __m256i(high));
    };
    // step * rank + 128 * exponent, plus the sign and bfloat16's bias of 0x3F80.
    const __m256i unbiased = _mm256_maddubs_epi16(pair(step, zero + -128), pair(rank, exponent));
    Shorts patterns = Shorts(_mm256_add_epi16(unbiased, pair(zero + -128, sign_and_bias)));
    if (__builtin_expect(rare, 0)) patterns = with_specials(patterns, Shorts(pair(codes, zero)));
    values[2 * half] = Words(patterns) << 16;
    values[2 * half + 1] = Words(patterns) & 0xFFFF0000;
  }
}

void decode_chunk(Words codes, Words (&values)[4]) {
  const __m256i runs =
      _mm256_permutevar8x32_epi32(__m256i(codes), __m256i(Ints{0, 2, 4, 6, 1, 3, 5, 7}));
  decode_arranged(Bytes(_mm256_shuffle_epi8(runs, kFromRuns.vector())), values);
}

void decode_quads(Words codes, Words (&values)[4]) {
  decode_arranged(Bytes(_mm256_shuffle_epi8(__m256i(codes), kFromQuads.vector())), values);
}

}  // namespace

constexpr Kernels kAvx2Kernels = make_kernels<Float32Math<4, 3>>();

}  // namespace lowp
