// Any processor: 128-bit compiler vectors (SSE2, NEON) and table look-ups for the codec.
#define LOWP_LANES 4
#define LOWP_PORTABLE
#include "cpu/kernels/other_formats.h"
#include "cpu/kernels/table.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words are split into bytes by shifting");

namespace lowp {
namespace {

typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

constexpr int kIgnoredBits = 19;

struct Tables {
  uint32_t values[256] = {}, e4m3[256] = {}, e5m2[256] = {};
  uint8_t codes[2][1 << (32 - kIgnoredBits)] = {};  // by [saturate][top bits of a float32]

  constexpr Tables() {
    for (uint32_t code = 0; code < 256; ++code) {
      values[code] = hif8::decode(code);
      e4m3[code] = code >> 7 << 31 | magnitude_bits(DType::kE4m3, code & 0x7F);
      e5m2[code] = code >> 7 << 31 | magnitude_bits(DType::kE5m2, code & 0x7F);
    }
    for (uint32_t top = 0; top < sizeof codes[0]; ++top) {
      codes[0][top] = hif8::encode(top << kIgnoredBits, false);
      codes[1][top] = hif8::encode(top << kIgnoredBits, true);
    }
  }
};
constexpr Tables kTables;

Words load_bytes(const char* source, int64_t bytes) { return load_prefix<Words>(source, bytes); }

void store_bytes(char* target, Words value, int64_t bytes) { store_prefix(target, value, bytes); }

void store_uncached(char* target, Words value) { store(target, value); }

Words load_halves(const char* source, int64_t count) {
  return __builtin_convertvector(load_prefix<Halves>(source, 2 * count), Words);
}

void store_halves(char* target, Words value, int64_t count) {
  store_prefix(target, __builtin_convertvector(value, Halves), 2 * count);
}

constexpr uint32_t kHalfRebias = (127 - 15) << 23;

Floats from_float16(Words halves) {
  const Ints magnitude = Ints(halves & 0x7FFF);
  const Words normal = Words(magnitude << 13) + kHalfRebias;
  const Words subnormal = Words(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Words finite = magnitude < 0x0400 ? subnormal : normal;
  return Floats((magnitude < 0x7C00 ? finite : normal | hif8::kFloatInf) | (halves & 0x8000) << 16);
}

Words to_float16(Floats values) {
  const Words bits = Words(values) & hif8::kFloatMagnitude;
  const Words normal = (bits - kHalfRebias + 0xFFF + ((bits >> 13) & 1)) >> 13;
  // One half has a last place of 2^-24, so adding it rounds to float16's subnormal steps.
  const Words subnormal = Words(Floats(bits) + 0.5f) - hif8::power_of_two(-1);
  Words half = Floats(bits) < 0x1p-14f ? subnormal : normal;
  half = Floats(bits) >= 0x1p16f ? splat(0x7C00u) : half;
  half = values == values ? half : splat(0x7E00u);
  return half | ((Words(values) >> 16) & 0x8000);
}

void transpose(Words (&rows)[kLanes]) {
  const Words a = rows[0], b = rows[1], c = rows[2], d = rows[3];
  LOWP_UNROLL
  for (int i = 0; i < kLanes; ++i) rows[i] = Words{a[i], b[i], c[i], d[i]};
}

Floats add_pairs(Floats low, Floats high) {
  return Floats{low[0], low[2], high[0], high[2]} + Floats{low[1], low[3], high[1], high[3]};
}

Floats add_product(Floats sum, Floats a, Floats b) { return sum + a * b; }

Floats square_root(Floats values) {
  LOWP_UNROLL
  for (int i = 0; i < kLanes; ++i) values[i] = __builtin_sqrtf(values[i]);
  return values;
}

Floats permute(Floats values, Ints lanes) {
  return Floats{values[lanes[0]], values[lanes[1]], values[lanes[2]], values[lanes[3]]};
}

int32_t max_lane(Ints values) {
  return greater(greater(values[0], values[1]), greater(values[2], values[3]));
}

Words encode_chunk(const Ints (&quotients)[4], bool saturate) {
  const uint8_t* table = kTables.codes[saturate];
  const auto quad = [&](Ints quotient) LOWP_INLINE_LAMBDA -> uint32_t {
    const Words top = Words(quotient) >> kIgnoredBits;
    return table[top[0]] | table[top[1]] << 8 | table[top[2]] << 16 | uint32_t(table[top[3]]) << 24;
  };
  return Words{quad(quotients[0]), quad(quotients[1]), quad(quotients[2]), quad(quotients[3])};
}

LOWP_INLINE uint32_t byte_of(uint32_t quad, int byte) { return (quad >> 8 * byte) & 0xFF; }

LOWP_INLINE void look_up_chunk(const uint32_t* table, Words codes, Words (&values)[4]) {
  LOWP_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint32_t quad = codes[i];
    values[i] = Words{table[byte_of(quad, 0)], table[byte_of(quad, 1)], table[byte_of(quad, 2)],
                      table[byte_of(quad, 3)]};
  }
}

LOWP_INLINE void look_up_quads(const uint32_t* table, Words codes, Words (&values)[4]) {
  LOWP_UNROLL
  for (int i = 0; i < 4; ++i) {
    values[i] = Words{table[byte_of(codes[0], i)], table[byte_of(codes[1], i)],
                      table[byte_of(codes[2], i)], table[byte_of(codes[3], i)]};
  }
}

void decode_chunk(Words codes, Words (&values)[4]) { look_up_chunk(kTables.values, codes, values); }

void decode_quads(Words codes, Words (&values)[4]) { look_up_quads(kTables.values, codes, values); }

class OtherDecoder {
 public:
  LOWP_INLINE explicit OtherDecoder(DType dtype)
      : is_int8_(dtype == DType::kInt8),
        table_(dtype == DType::kE4m3 ? kTables.e4m3 : kTables.e5m2) {}

  LOWP_INLINE void chunk(Words codes, Words (&values)[4]) const {
    if (!is_int8_) return look_up_chunk(table_, codes, values);
    LOWP_UNROLL
    for (int i = 0; i < 4; ++i) {
      // SSE2 cannot shift each lane by its own count. The conversion and the factors are exact.
      const Ints bytes = Ints(splat(codes[i]) & Words{0xFF, 0xFF00, 0xFF0000, 0xFF000000});
      const Ints extended =
          (bytes ^ Ints{0x80, 0x8000, 0x800000, 0}) - Ints{0x80, 0x8000, 0x800000, 0};
      values[i] =
          Words(__builtin_convertvector(extended, Floats) * Floats{1, 0x1p-8f, 0x1p-16f, 0x1p-24f});
    }
  }
  LOWP_INLINE void quads(Words codes, Words (&values)[4]) const {
    is_int8_ ? decode_int8_quads(codes, values) : look_up_quads(table_, codes, values);
  }

 private:
  bool is_int8_;
  const uint32_t* table_;
};

}  // namespace

constexpr Kernels kPortableKernels = make_kernels<Float32Math<4, 2>>(make_codec<PlainCodec>());

}  // namespace lowp
