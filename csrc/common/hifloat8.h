// The HiFloat8 format on float32 bit patterns, with no framework. docs/format.md specifies it.
//
// Everything is `static`: files built for different instruction sets include this header, and the
// linker must not hand one file's copy to another.
#pragma once

#include <cstdint>

namespace lowp::hif8 {

constexpr uint8_t kSign = 0x80;
constexpr uint8_t kNan = 0x80;
constexpr uint8_t kInf = 0x6F;
constexpr uint8_t kMax = 0x6E;

constexpr int kMinExponent = -22;
constexpr int kMinNormalExponent = -15;
constexpr int kMaxExponent = 15;

constexpr uint32_t kFloatMagnitude = 0x7FFFFFFF;
constexpr uint32_t kFloatMantissa = 0x007FFFFF;
constexpr uint32_t kFloatInf = 0x7F800000;
constexpr uint32_t kFloatNan = 0x7FC00000;

static constexpr uint32_t power_of_two(int exponent) { return uint32_t(exponent + 127) << 23; }

static constexpr int mantissa_width(int exponent) {
  const int distance = exponent < 0 ? -exponent : exponent;
  return distance < 4 ? 3 : distance < 8 ? 2 : distance < 16 ? 1 : 0;
}

// The code of 2^exponent. The mantissa goes into its low bits.
static constexpr uint8_t binade_code(int exponent) {
  if (exponent < kMinNormalExponent) return exponent + 23;
  const int negative = exponent < 0;
  const int distance = negative ? -exponent : exponent;
  if (distance == 0) return 0x08;
  if (distance == 1) return 0x10 | negative << 3;
  if (distance < 4) return 0x20 | negative << 4 | (distance - 2) << 3;
  if (distance < 8) return 0x40 | negative << 4 | (distance - 4) << 2;
  return 0x60 | negative << 4 | (distance - 8) << 1;
}

static constexpr uint32_t decode(uint8_t code) {
  if (code == kNan) return kFloatNan;
  const uint32_t sign = uint32_t(code & kSign) << 24;
  const int magnitude = code & ~kSign;
  if (magnitude == kInf) return sign | kFloatInf;
  for (int exponent = kMinExponent; exponent <= kMaxExponent; ++exponent) {
    const int width = mantissa_width(exponent);
    const int mantissa = magnitude - binade_code(exponent);
    if (mantissa >= 0 && mantissa < 1 << width) {
      return sign | power_of_two(exponent) | mantissa << (23 - width);
    }
  }
  return 0;
}

// Rounds to nearest, ties away from zero. Signalling NaNs aside, only the top 13 bits matter.
static constexpr uint8_t encode(uint32_t bits, bool saturate) {
  const uint8_t sign = (bits >> 24) & kSign;
  uint32_t magnitude = bits & kFloatMagnitude;
  if (magnitude > kFloatInf) return kNan;
  if (magnitude == kFloatInf) return sign | kInf;
  if (magnitude < power_of_two(kMinExponent - 1)) return 0;
  if (magnitude < power_of_two(kMinExponent)) return sign | binade_code(kMinExponent);

  const uint32_t step = 1u << (23 - mantissa_width(int(magnitude >> 23) - 127));
  magnitude = (magnitude + step / 2) & ~(step - 1);
  if (magnitude > power_of_two(kMaxExponent)) return sign | (saturate ? kMax : kInf);
  const int exponent = int(magnitude >> 23) - 127;
  const int mantissa = (magnitude & kFloatMantissa) >> (23 - mantissa_width(exponent));
  return sign | binade_code(exponent) | mantissa;
}

// Hybrid rounding. `Int` is int32_t or a vector of it, and thresholds count 2^-14ths of a step.

template <class Int>
static constexpr Int threshold_of_float32(Int quotient_bits) {
  const Int low = quotient_bits & 0x3FFF;
  return low == 0 ? low + 0x2000 : low;
}

template <class Int>
static constexpr Int threshold_of_float16(Int source_bits) {
  return ((source_bits & 1) << 13) + 0x1000;
}

// Moves a quotient onto the value that hybrid rounding picks, which `encode` then leaves in place.
template <class Int>
static constexpr Int round_hybrid(Int bits, Int threshold) {
  const Int zero = {};
  const Int exponent = ((bits >> 23) & 0xFF) - 127;
  const Int distance = exponent < 0 ? -exponent : exponent;
  Int step = zero + (1 << 21);
  Int limit = threshold << 7;
  step = distance > 7 ? step + step : step;
  limit = distance > 7 ? limit + limit : limit;
  step = distance > 15 ? step + step : step;
  limit = distance > 15 ? limit + limit : limit;

  // Between zero and the smallest value, the hidden bit is dropped too.
  const auto below_smallest = exponent == kMinExponent - 1;
  limit = below_smallest ? limit + limit - (1 << 23) : limit;
  const auto applies = (distance > 3) & (exponent >= kMinExponent - 1) & (exponent <= kMaxExponent);
  step = applies ? step : zero;
  const Int dropped = applies ? bits & (step - 1) : zero;
  const Int truncated = bits - dropped;
  return dropped >= limit ? truncated + step : below_smallest ? zero : truncated;
}

}  // namespace lowp::hif8
