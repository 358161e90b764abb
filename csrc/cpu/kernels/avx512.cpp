// AVX-512 with VBMI and BF16. The codec works on 64 bytes at a time with byte permutes, and every
// HiF8 value is exact in bfloat16, so products of codes run on the bfloat16 dot product.
#include <immintrin.h>

#define LOWP_LANES 16
#include "cpu/kernels/vectors.h"

namespace lowp {
namespace {

template <int kSize>
struct Table {
  alignas(kCacheLine) uint8_t entries[kSize] = {};

  template <class Entry>
  constexpr explicit Table(Entry entry) {
    for (int i = 0; i < kSize; ++i) entries[i] = uint8_t(entry(i));
  }
  LOWP_INLINE __m512i vector(int index = 0) const { return load<__m512i>(entries + 64 * index); }
  // Ignores the index's bits from kSize upwards.
  LOWP_INLINE __m512i operator[](__m512i index) const {
    if constexpr (kSize == 64) {
      return _mm512_permutexvar_epi8(index, vector());
    } else {
      return _mm512_permutex2var_epi8(vector(0), index, vector(1));
    }
  }
};

LOWP_INLINE __m512i bytes_of(int value) { return _mm512_set1_epi8(char(value)); }

LOWP_INLINE uint64_t first_bits(int64_t count) {
  return count <= 0 ? 0 : count >= 64 ? ~uint64_t(0) : (uint64_t(1) << count) - 1;
}

Words load_bytes(const char* source, int64_t bytes) {
  if (__builtin_constant_p(bytes) && bytes >= kChunk) return load<Words>(source);
  return Words(_mm512_maskz_loadu_epi8(first_bits(bytes), source));
}

void store_bytes(char* target, Words value, int64_t bytes) {
  if (__builtin_constant_p(bytes) && bytes >= kChunk) return store(target, value);
  _mm512_mask_storeu_epi8(target, first_bits(bytes), __m512i(value));
}

Words load_halves(const char* source, int64_t count) {
  const bool whole = __builtin_constant_p(count) && count >= kLanes;
  return Words(_mm512_cvtepu16_epi32(whole ? load<__m256i>(source)
                                           : _mm256_maskz_loadu_epi16(first_bits(count), source)));
}

void store_halves(char* target, Words value, int64_t count) {
  const __m256i halves = _mm512_cvtepi32_epi16(__m512i(value));
  if (__builtin_constant_p(count) && count >= kLanes) return store(target, halves);
  _mm256_mask_storeu_epi16(target, first_bits(count), halves);
}

Floats from_float16(Words halves) {
  return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(halves)));
}

Words to_float16(Floats values) {
  return Words(_mm512_cvtepu16_epi32(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)));
}

void transpose(Words (&rows)[kLanes]) {
  __m512i a[kLanes], b[kLanes];
  LOWP_UNROLL
  for (int i = 0; i < kLanes; i += 2) {
    a[i] = _mm512_unpacklo_epi32(__m512i(rows[i]), __m512i(rows[i + 1]));
    a[i + 1] = _mm512_unpackhi_epi32(__m512i(rows[i]), __m512i(rows[i + 1]));
  }
  LOWP_UNROLL
  for (int i = 0; i < kLanes; i += 2) {
    const int from = i / 4 * 4 + i % 4 / 2;
    b[i] = _mm512_unpacklo_epi64(a[from], a[from + 2]);
    b[i + 1] = _mm512_unpackhi_epi64(a[from], a[from + 2]);
  }
  LOWP_UNROLL
  for (int i = 0; i < kLanes / 2; ++i) {
    const int at = i / 4 * 8 + i % 4;
    a[at] = _mm512_shuffle_i32x4(b[at], b[at + 4], 0x88);
    a[at + 4] = _mm512_shuffle_i32x4(b[at], b[at + 4], 0xDD);
  }
  LOWP_UNROLL
  for (int i = 0; i < kLanes / 2; ++i) {
    rows[i] = Words(_mm512_shuffle_i32x4(a[i], a[i + 8], 0x88));
    rows[i + 8] = Words(_mm512_shuffle_i32x4(a[i], a[i + 8], 0xDD));
  }
}

Floats add_pairs(Floats low, Floats high) {
  const Ints even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return _mm512_permutex2var_ps(low, __m512i(even), high) +
         _mm512_permutex2var_ps(low, __m512i(even + 1), high);
}

int32_t max_lane(Ints values) { return _mm512_reduce_max_epi32(__m512i(values)); }

// Encoding finds a value's rank among the 128 magnitudes: the rank of its binade's first value plus
// its rounded mantissa. A carry into the next binade then needs no special case.
constexpr int kLowestExponent = hif8::kMinExponent - 2;  // this and all below round to zero
constexpr int kBinades = hif8::kMaxExponent + 1 - kLowestExponent;
constexpr int kInfRank = 127;

constexpr int first_rank(int exponent) {
  if (exponent <= kLowestExponent) return 0;
  int rank = 1;
  for (int below = hif8::kMinExponent; below < exponent; ++below) {
    rank += 1 << hif8::mantissa_width(below);
  }
  return rank;
}

constexpr Table<64> kFirstRank([](int binade) { return first_rank(kLowestExponent + binade); });
constexpr Table<64> kWidth([](int binade) {
  return hif8::mantissa_width(kLowestExponent + binade) << 4;
});
constexpr Table<64> kRounded([](int width_and_sixteenths) {
  const int width = width_and_sixteenths >> 4;
  return ((width_and_sixteenths & 15) + (8 >> width)) >> (4 - width);
});
constexpr Table<128> kCodeOfRank([](int rank) {
  int exponent = hif8::kMinExponent;
  while (first_rank(exponent + 1) <= rank) ++exponent;
  return rank == 0 ? 0 : hif8::binade_code(exponent) + rank - first_rank(exponent);
});
// Byte 3 of each of 32 floats, then byte 2 of each.
constexpr Table<64> kTopBytes([](int at) { return at % 32 * 4 + 3 - at / 32; });

Words encode_chunk(const Ints (&quotients)[4], bool saturate) {
  const auto top_bytes = [&](int i) LOWP_INLINE_LAMBDA {
    return _mm512_permutex2var_epi8(__m512i(quotients[i]), kTopBytes.vector(),
                                    __m512i(quotients[i + 1]));
  };
  const __m512i first = top_bytes(0), second = top_bytes(2);
  const __m512i high = _mm512_shuffle_i64x2(first, second, 0x44);
  const __m512i low = _mm512_shuffle_i64x2(first, second, 0xEE);
  const __m512i exponent = _mm512_add_epi8(high, high) | (_mm512_srli_epi16(low, 7) & bytes_of(1));
  const __m512i sixteenths = _mm512_srli_epi16(low, 3) & bytes_of(15);

  const __m512i binade = _mm512_min_epu8(
      _mm512_subs_epu8(exponent, bytes_of(127 + kLowestExponent)), bytes_of(kBinades));
  const __mmask64 has_steps = _mm512_cmpgt_epu8_mask(binade, bytes_of(1));
  const __mmask64 finite = _mm512_cmpneq_epi8_mask(exponent, bytes_of(0xFF));
  __m512i rank = kFirstRank[binade];
  rank = _mm512_mask_add_epi8(rank, has_steps, rank, kRounded[kWidth[binade] | sixteenths]);
  rank = _mm512_mask_min_epu8(bytes_of(kInfRank), finite, rank, bytes_of(kInfRank - saturate));

  const __m512i code = kCodeOfRank[rank] | (high & bytes_of(hif8::kSign));
  const __mmask64 nan = _mm512_mask_test_epi8_mask(~finite, sixteenths, sixteenths);
  const __m512i one_zero = _mm512_maskz_mov_epi8(_mm512_test_epi8_mask(rank, rank), code);
  return Words(_mm512_mask_mov_epi8(one_zero, nan, bytes_of(hif8::kNan)));
}

constexpr Table<128> kHighByte([](int code) { return hif8::decode(code) >> 24; });
constexpr Table<128> kLowByte([](int code) { return hif8::decode(code) >> 16; });

// Byte `at` of the codes becomes one half of a word in one of two registers of bfloat16 pairs.
// Permuting the codes beforehand gives any order for the price of one instruction.
struct Place {
  int vector, word, half;
  constexpr explicit Place(int at)
      : vector(at % 16 / 8), word(at / 16 * 4 + at % 8 / 2), half(at % 2) {}
};

// Looks up 16-bit floats by the codes' magnitudes. All ones is NaN in bfloat16 and in float16.
LOWP_INLINE void decode_pairs(__m512i codes, Words* pairs, const Table<128>& high_bytes = kHighByte,
                              const Table<128>& low_bytes = kLowByte) {
  const __mmask64 nan = _mm512_cmpeq_epi8_mask(codes, bytes_of(hif8::kNan));
  const __m512i high = high_bytes[codes] ^ (codes & bytes_of(hif8::kSign));
  const __m512i high_or_nan = _mm512_mask_mov_epi8(high, nan, bytes_of(0xFF));
  const __m512i low_or_nan = _mm512_mask_mov_epi8(low_bytes[codes], nan, bytes_of(0xFF));
  pairs[0] = Words(_mm512_unpacklo_epi8(low_or_nan, high_or_nan));
  pairs[1] = Words(_mm512_unpackhi_epi8(low_or_nan, high_or_nan));
}

template <class Source>
constexpr Table<64> order_of(Source source) {
  return Table<64>([=](int at) { return source(Place(at)); });
}

constexpr Table<64> kFloatOrder =
    order_of([](Place to) { return (2 * to.vector + to.half) * kLanes + to.word; });
constexpr Table<64> kPairOrder =
    order_of([](Place to) { return (to.vector * kLanes + to.word) * 2 + to.half; });
constexpr Table<64> kQuadOrder =
    order_of([](Place to) { return 4 * to.word + 2 * to.vector + to.half; });
constexpr Table<64> kInterleavedOrder[2] = {
    order_of([](Place to) { return to.half * kChunk + to.vector * kLanes + to.word; }),
    order_of([](Place to) { return to.half * kChunk + (2 + to.vector) * kLanes + to.word; })};

LOWP_INLINE __m512i arrange(Words codes, const Table<64>& order) {
  return _mm512_permutexvar_epi8(order.vector(), __m512i(codes));
}

LOWP_INLINE void decode_floats(__m512i codes, Words (&values)[4]) {
  Words pairs[2];
  decode_pairs(codes, pairs);
  LOWP_UNROLL
  for (int i = 0; i < 2; ++i) {
    values[2 * i] = pairs[i] << 16;
    values[2 * i + 1] = pairs[i] & 0xFFFF0000;
  }
}

void decode_chunk(Words codes, Words (&values)[4]) {
  decode_floats(arrange(codes, kFloatOrder), values);
}

void decode_quads(Words codes, Words (&values)[4]) {
  decode_floats(arrange(codes, kQuadOrder), values);
}

struct BFloat16Math {
  static constexpr int kDepth = 2, kTileRows = 8, kTilePanels = 3;

  static LOWP_INLINE Floats multiply_add(Floats sum, Words a, Words b) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }
  // The drivers bring this engine no floats but bfloat16.
  template <DType>
  static LOWP_INLINE Words load_floats(const char* source, int64_t count) {
    return load_bytes(source, 2 * count);
  }
  static LOWP_INLINE void decode(Words codes, Words (&values)[2]) {
    decode_pairs(arrange(codes, kPairOrder), values);
  }
  static LOWP_INLINE void decode_transposed(Words codes, Words (&values)[2]) {
    decode_pairs(arrange(codes, kQuadOrder), values);
  }
  static LOWP_INLINE void decode_interleaved(const Words (&lines)[2], Words (&values)[4]) {
    LOWP_UNROLL
    for (int i = 0; i < 2; ++i) {
      const __m512i order = kInterleavedOrder[i].vector();
      decode_pairs(_mm512_permutex2var_epi8(__m512i(lines[0]), order, __m512i(lines[1])),
                   values + 2 * i);
    }
  }
};

}  // namespace
}  // namespace lowp

#include "cpu/kernels/table.h"

namespace lowp {
namespace {

// Over a long run with a 16-bit result, the 128 magnitudes are scaled and rounded just once.
void decode_line_by_table(const char* codes, const Line& line, const float* scales, DType dtype,
                          char* out) {
  if (dtype == DType::kFloat32 || line.run < 1024)
    return decode_line(codes, line, scales, dtype, out);
  static constexpr Table<128> kMagnitudes([](int code) { return code; });
  for_each_run(line, [&](int64_t start, int64_t size, int64_t index) {
    uint8_t values[2 * 128];
    decode_line(reinterpret_cast<const char*>(kMagnitudes.entries), {128, 128, 128}, scales + index,
                dtype, reinterpret_cast<char*>(values));
    const Table<128> low([&](int code) { return values[2 * code]; });
    const Table<128> high([&](int code) { return values[2 * code + 1]; });
    const char* source = codes + start;
    char* target = out + 2 * start;
    in_steps<kChunk>(size, [&](int64_t at, int64_t count) LOWP_INLINE_LAMBDA {
      read_ahead<DType::kCodes>(source + at);
      Words pairs[2];
      decode_pairs(arrange(load_bytes(source + at, count), kPairOrder), pairs, high, low);
      store_bytes(target + 2 * at, pairs[0], 2 * count);
      store_bytes(target + 2 * at + kChunk, pairs[1], 2 * count - kChunk);
    });
  });
}

constexpr Engine kBFloat16Engine = make_engine<BFloat16Math>();

}  // namespace

constexpr Kernels kAvx512Kernels = {{amax_line, encode_line, decode_line_by_table},
                                    make_engine<Float32Math<8, 3>>(),
                                    &kBFloat16Engine,
                                    scale_panels,
                                    finish};

}  // namespace lowp
