// AVX2 with FMA and F16C.
#include <immintrin.h>

#define LOWP_LANES 8
#include "cpu/kernels/shuffle_decode.h"
#include "cpu/kernels/shuffle_dot.h"
#include "cpu/kernels/shuffle_encode.h"
#include "cpu/kernels/shuffle_matmul.h"
#include "cpu/kernels/table.h"

namespace lowp {
namespace {

Words load_bytes(const char* source, int64_t bytes) { return load_prefix<Words>(source, bytes); }

void store_bytes(char* target, Words value, int64_t bytes) { store_prefix(target, value, bytes); }

LOWP_INLINE __m128i narrow(Words halves) {
  const __m256i wide = __m256i(halves);
  return _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
}

void store_uncached(char* target, Words value) {
  _mm256_stream_si256(reinterpret_cast<__m256i*>(target), __m256i(value));
}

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

Words shuffle_bytes(Words bytes, Words order) {
  const __m256i low = _mm256_permute4x64_epi64(__m256i(bytes), 0x44);
  const __m256i high = _mm256_permute4x64_epi64(__m256i(bytes), 0xEE);
  return Words(_mm256_blendv_epi8(_mm256_shuffle_epi8(low, __m256i(order)),
                                  _mm256_shuffle_epi8(high, __m256i(order)), __m256i(order << 3)));
}

Floats add_pairs(Floats low, Floats high) {
  return Floats(_mm256_permute4x64_epi64(__m256i(_mm256_hadd_ps(low, high)), 0xD8));
}

Floats add_product(Floats sum, Floats a, Floats b) { return _mm256_fmadd_ps(a, b, sum); }

Floats square_root(Floats values) { return _mm256_sqrt_ps(values); }

Floats permute(Floats values, Ints lanes) {
  return _mm256_permutevar8x32_ps(values, __m256i(lanes));
}

int32_t max_lane(Ints values) {
  const __m256i wide = __m256i(values);
  __m128i most = _mm_max_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
  most = _mm_max_epi32(most, _mm_shuffle_epi32(most, 0x4E));
  return _mm_cvtsi128_si32(_mm_max_epi32(most, _mm_shuffle_epi32(most, 0xB1)));
}

Bytes where_negative(Bytes condition, Bytes then, Bytes otherwise) {
  return Bytes(_mm256_blendv_epi8(__m256i(otherwise), __m256i(then), __m256i(condition)));
}

Bytes with_sign(Bytes magnitudes, Bytes of) {
  return magnitudes | Bytes(_mm256_sign_epi8(__m256i(of & -128), __m256i(magnitudes)));
}

bool any_negative(Bytes bytes) { return _mm256_movemask_epi8(__m256i(bytes)); }

Words in_widening_order(Words bytes) { return bytes; }

Floats widen(const Register (&halves)[2], int i) {
  return _mm256_cvtph_ps(reinterpret_cast<const __m128i*>(halves + i % 2)[i / 2]);
}

// Moves whole registers of 16-bit floats without a detour through 32-bit lanes.
struct Avx2Codec : ShuffleCodec {
  template <DType kType>
  static LOWP_INLINE Floats load_floats(const char* x, int64_t count) {
    if (kType == DType::kFloat32 || count < kLanes) return PlainCodec::load_floats<kType>(x, count);
    const __m128i halves = load<__m128i>(x);
    if (kType == DType::kFloat16) return _mm256_cvtph_ps(halves);
    const Words into_high_halves = Words(lane_numbers()) * 0x02020000 + 0x01008080;
    return Floats(
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves), __m256i(into_high_halves)));
  }

  template <DType kType>
  static LOWP_INLINE void store_chunk(char* out, const Floats (&values)[4], int64_t count) {
    if (kType == DType::kFloat32 || count < kChunk ||
        (kType == DType::kBFloat16 && __builtin_expect(any_nan(values), 0))) {
      return PlainCodec::store_chunk<kType>(out, values, count);
    }
    LOWP_UNROLL
    for (int i = 0; i < 4; i += 2, out += kChunk) {
      if (kType == DType::kBFloat16) {
        store(out, round_to_bfloat16(values[i], values[i + 1]));
      } else {
        store(out, _mm256_cvtps_ph(values[i], _MM_FROUND_TO_NEAREST_INT));
        store(out + kChunk / 2, _mm256_cvtps_ph(values[i + 1], _MM_FROUND_TO_NEAREST_INT));
      }
    }
  }

 private:
  static LOWP_INLINE bool any_nan(const Floats (&values)[4]) {
    return any_negative(Bytes(_mm256_cmp_ps(values[0], values[1], _CMP_UNORD_Q)) |
                        Bytes(_mm256_cmp_ps(values[2], values[3], _CMP_UNORD_Q)));
  }

  // A NaN could round into the sign.
  static LOWP_INLINE __m256i round_to_bfloat16(Floats first, Floats second) {
    // That order puts the words' low halves before their high halves.
    const __m256i a = _mm256_shuffle_epi8(__m256i(first), kFromQuads.vector());
    const __m256i b = _mm256_shuffle_epi8(__m256i(second), kFromQuads.vector());
    const HalfWords high = HalfWords(_mm256_unpackhi_epi64(a, b));
    // The average's top bit is the carry out of low + 0x7FFF + (high & 1).
    const __m256i average =
        _mm256_avg_epu16(_mm256_unpacklo_epi64(a, b),
                         __m256i((high & kept(HalfWords{} + 1)) | kept(HalfWords{} + 0x7FFE)));
    return _mm256_permute4x64_epi64(__m256i(high + (HalfWords(average) >> 15)), 0xD8);
  }
};

}  // namespace

constexpr Kernels kAvx2Kernels = make_kernels<Float32Math<4, 3>>(make_codec<Avx2Codec>());

}  // namespace lowp
