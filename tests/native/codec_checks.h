// amax, quantize, encode, dequantize and the casts, against scalar code.
#pragma once

#include "common/stochastic.h"
#include "cpu/cast.h"
#include "cpu/codec.h"
#include "support.h"

namespace lowp {

constexpr int64_t kSeed = 7;

struct Rounding {
  const char* name;
  bool hybrid;
  std::optional<int64_t> seed;
};
constexpr Rounding kRoundings[] = {
    {"nearest", false, {}}, {"hybrid", true, {}}, {"stochastic", false, kSeed}};

inline uint32_t hash_of(int64_t index, int64_t seed) {
  const hif8::NoiseKey key = hif8::key_of(seed);
  return hif8::noise_of(uint32_t(index) * key.kStride + key.start, key.mask);
}

// The distance between HiF8's values around a magnitude, if its binades went on downwards.
inline double gap_at(float size) {
  const int exponent = std::max(std::ilogb(size), -127);
  return std::ldexp(1.0, exponent - hif8::mantissa_width(exponent));
}

inline float round_stochastically(float quotient, uint32_t hash) {
  const float size = std::abs(quotient);
  if (!(size < 65536)) return quotient;
  const double gap = std::max(gap_at(size), 0x1p-22);
  return std::copysign(std::floor(size / gap + (hash >> 12) * 0x1p-20) * gap, quotient);
}

inline Matrix encoded(const Matrix& x, const Matrix& scale, const Rounding& rounding,
                      bool saturate) {
  return Matrix(DType::kCodes, x.rows, x.columns).with_bits([&](int64_t row, int64_t column) {
    float quotient = x.value(row, column) / scale.covering(x, row, column);
    if (rounding.seed) {
      quotient = round_stochastically(quotient, hash_of(row * x.columns + column, kSeed));
    }
    const int32_t bits = bit_cast<int32_t>(quotient);
    const int32_t threshold = x.dtype == DType::kFloat32
                                  ? hif8::threshold_of_float32(bits)
                                  : hif8::threshold_of_float16<int32_t>(x.bits(row, column));
    return hif8::encode(rounding.hybrid ? hif8::round_hybrid(bits, threshold) : bits, saturate);
  });
}

inline Matrix cast_to(DType format, const Matrix& x, const Matrix& scale) {
  return Matrix(format, x.rows, x.columns).with_bits([&](int64_t row, int64_t column) {
    const float value = x.value(row, column);
    if (format == DType::kE5m2 && std::isinf(value)) return value < 0 ? 0xFCu : 0x7Cu;
    return bits_of(format, value / scale.covering(x, row, column));
  });
}

inline void check_dequantize(const Matrix& codes, const Matrix& scale, DType dtype) {
  const Matrix values =
      Matrix(dtype, codes.rows, codes.columns).with_values([&](int64_t row, int64_t column) {
        return codes.value(row, column) * scale.covering(codes, row, column);
      });
  expect("dequantize", {values}, [&](auto& out) { dequantize(codes, scale, out[0]); });
}

// A float32 with this top half, and a bottom half that sits on an edge of some rounding.
inline uint32_t float32_on_an_edge(uint32_t top) {
  const uint32_t kind = random_bits() % 8;
  uint32_t bits = top << 16 | random_bits() >> 16;
  if (kind < 4) return top << 16 | (kind == 3 ? 0xFFFF : kind == 2 ? 0x100 : kind);
  if (kind == 4) return bits & ~0x3FFF;
  // Hybrid rounding's threshold becomes its dropped bits, or one more.
  const int exponent = int(top >> 7 & 0xFF) - 127;
  const int shift = exponent == -23 ? 10 : 9 - hif8::mantissa_width(exponent);
  for (int i = 0; kind > 5 && i < 3; ++i) {
    bits = (bits & ~0x3FFF) | ((((bits | 1 << 23) >> shift) + kind % 2) & 0x3FFF);
  }
  return bits;
}

inline void check_every_input() {
  for (DType dtype : kFloatTypes) {
    const Matrix x = Matrix(dtype, 1, 65536).with_bits([&](int64_t, uint32_t top) {
      return dtype == DType::kFloat32 ? float32_on_an_edge(top) : top;
    });
    // A small scale gives subnormal inputs a code, and makes finite ones overflow.
    for (float factor : {1.0f, dtype == DType::kFloat16 ? 0.37f : 0x1.3p-120f}) {
      const Matrix scale =
          Matrix(DType::kFloat32, 1, 1).with_values([&](auto...) { return factor; });
      const bool saturate = factor != 1;
      for (const Rounding& rounding : kRoundings) {
        expect(rounding.name, {encoded(x, scale, rounding, saturate)}, [&](auto& out) {
          encode(x, scale, rounding.hybrid, saturate, out[0], rounding.seed);
        });
      }
      for (DType format : kOtherFormats) {
        expect("cast", {cast_to(format, x, scale)},
               [&](auto& out) { encode_valid_rows(x, scale, {}, out[0]); });
      }
    }
    const Matrix sizes = Matrix(DType::kFloat32, 1, 65536).with_values([&](int64_t, int64_t at) {
      return std::abs(x.value(0, at));
    });
    expect("amax", {sizes}, [&](auto& out) { amax(x, {}, out[0]); });
  }
}

inline void check_every_code() {
  // One, ties in both 16-bit types, NaNs with every bit set, Inf, zero and subnormal products.
  constexpr uint32_t kEdges[] = {0x3F800000, 0x3F808000, 0x3F818000, 0x3F801000,
                                 0x3F803000, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800000,
                                 0,          0x00800000, 0x7F7FFFFF};
  const Matrix scale = Matrix(DType::kFloat32, 48, 1).with_bits([&](size_t row, int64_t) {
    return row < std::size(kEdges) ? kEdges[row] : 0x38000000 + random_bits() % 0x10000000;
  });
  const Matrix codes = Matrix(DType::kCodes, 48, 256).with_bits(std::plus<int64_t>());
  for (DType dtype : kFloatTypes) check_dequantize(codes, scale, dtype);
}

inline float random_value() {
  const float integer = int(random_bits() % 2001) - 1000;
  return std::ldexp(integer, -int(random_bits() % 24));
}

inline void check_blocks(DType dtype, const Sizes& shape, const Sizes& block, Layout layout,
                         const Rounding& rounding, DType format) {
  const Matrix x =
      Matrix(dtype, shape[0], shape[1], layout).with_values([](auto...) { return random_value(); });
  const auto by_block = [&] {
    return Matrix(DType::kFloat32, shape[0] / block[0], shape[1] / block[1]);
  };
  const Matrix largest = by_block();
  if (largest.numel() > 2) x.set(0, 0, NAN), x.set(x.rows - 1, x.columns - 1, -INFINITY);
  x.for_each([&](int64_t row, int64_t column) {
    const float size = std::abs(x.value(row, column));
    const float before = largest.covering(x, row, column);
    if (std::isnan(size) || size > before) largest.set(row / block[0], column / block[1], size);
  });
  expect("amax", {largest}, [&](auto& out) { amax(x, {}, out[0]); });

  const Matrix scale = by_block().with_values([&](int64_t row, int64_t column) {
    const float size = largest.value(row, column);
    return size > 0 && std::isfinite(size) ? size * (1.0f / 15) : 1;
  });
  const Matrix codes = encoded(x, scale, rounding, true);
  expect(std::string("quantize, ") + rounding.name, {codes, scale},
         [&](auto& out) { quantize(x, 15, rounding.hybrid, {}, out[0], out[1], rounding.seed); });
  const Matrix laid_out = Matrix(DType::kCodes, x.rows, x.columns, layout);
  check_dequantize(laid_out.with_bits([&](auto... at) { return codes.bits(at...); }), scale, dtype);

  const Matrix other_scale = by_block().with_values([&](int64_t row, int64_t column) {
    const float size = largest.value(row, column);
    if (!std::isfinite(size)) return format == DType::kE5m2 ? 1 : NAN;
    return size > 0 ? size / 127 : 1;
  });
  expect("cast", {cast_to(format, x, other_scale), other_scale},
         [&](auto& out) { cast(x, ScaleRule::kQuotient, 127, {}, out[0], out[1]); });
}

// Tails, short and long rows, every granularity and every layout. The roundings and formats take
// turns.
inline void check_shapes(bool brief) {
  const Sizes shapes[] = {
      {3, 7, 1}, {21, 39, 13}, {18, 288, 32}, {2, 2085, 3}};  // and a group size
  int turn = 0;
  for (const Sizes& shape : shapes) {
    const int64_t rows = shape[0], columns = shape[1], group = shape[2];
    const Sizes blocks[] = {shape, {1, columns}, {rows, 1}, {1, group}, {rows % 3 ? 2 : 3, group}};
    for (const Sizes& block : blocks) {
      for (Layout layout : kLayouts) {
        for (int i = 0; i < 3; ++i) {
          if (brief && i != turn / 3 % 3) continue;
          check_blocks(kFloatTypes[i], shape, block, layout, kRoundings[(turn + i) % 3],
                       kOtherFormats[(turn + 2 * i) % 3]);
        }
        ++turn;
      }
    }
  }
}

}  // namespace lowp
