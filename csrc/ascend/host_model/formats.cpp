#include "ascend/host_model/formats.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace lowp::model {
namespace {

constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr uint8_t kNanCode = 0x80, kInfCode = 0x6F, kLargestCode = 0x6E;
constexpr int kLowestExponent = -22, kHighestExponent = 15;

// Below the sign, a prefix code gives the width of the exponent. The mantissa has what is left.
float parse_magnitude(int code) {
  if (code == kInfCode) return kInf;
  if (code >> 3 == 0) return code == 0 ? 0 : std::ldexp(1.0f, code - 23);
  const int exponent_bits = code >> 5 ? 1 + (code >> 5) : code >> 4;
  const int mantissa_bits = std::min(3, 5 - exponent_bits);
  int exponent = 0;
  if (exponent_bits > 0) {
    // Its top bit is its sign, in the place of a hidden 1.
    const int top = 1 << (exponent_bits - 1), field = code >> mantissa_bits & (2 * top - 1);
    exponent = field & top ? -field : field + top;
  }
  const int one = 1 << mantissa_bits;
  return std::ldexp(float(one + code % one), exponent - mantissa_bits);
}

struct Tables {
  std::array<float, 256> values;
  // By a float's exponent and its top three mantissa bits, for the values that HiF8 has.
  std::array<uint8_t, 2048> codes = {};

  Tables() {
    for (int code = 0; code < 128; ++code) {
      values[code] = parse_magnitude(code);
      values[code + 128] = -values[code];
      codes[bit_cast<uint32_t>(values[code]) >> 20] = code;
    }
    values[kNanCode] = kNan;
  }
};

const Tables tables;

// The pattern of a finite magnitude, rounded onto the grid, which here has no upper end.
uint32_t round_magnitude(uint32_t bits, bool hybrid) {
  const int exponent = int(bits >> 23) - 127, distance = std::abs(exponent);
  const uint32_t threshold = bits & 0x3FFF;
  if (exponent < kLowestExponent - 1) return 0;
  if (exponent == kLowestExponent - 1) {
    const uint32_t fraction = 0x2000 | (bits >> 10 & 0x1FFF);
    return !hybrid || fraction >= threshold ? uint32_t(kLowestExponent + 127) << 23 : 0;
  }
  const int dropped = distance <= 3 ? 20 : distance <= 7 ? 21 : distance <= 15 ? 22 : 23;
  const uint32_t fraction = bits >> (dropped - 14) & 0x3FFF;
  const bool up = fraction >= (hybrid && distance > 3 ? threshold : 0x2000);
  return ((bits >> dropped) + up) << dropped;
}

uint16_t with_sign_of(float value, uint32_t magnitude) {
  return (std::signbit(value) ? 0x8000 : 0) | magnitude;
}

}  // namespace

float to_float(hifloat8_t value) { return tables.values[value.bits]; }

float to_float(half value) {
  const uint32_t magnitude = value.bits & 0x7FFF;
  const float result = magnitude > 0x7C00    ? kNan
                       : magnitude == 0x7C00 ? kInf
                       : magnitude < 0x400   ? magnitude * 0x1p-24f
                                             : bit_cast<float>((magnitude << 13) + (112u << 23));
  return value.bits >> 15 ? -result : result;
}

half to_half(float value, bool saturate) {
  if (std::isnan(value)) return {uint16_t(saturate ? 0 : 0x7FFF)};
  const float magnitude = std::min(std::fabs(value), saturate ? 65504.0f : 65536.0f);
  if (magnitude < 0x1p-14f) return {with_sign_of(value, std::lrint(magnitude * 0x1p24f))};
  const uint32_t bits = bit_cast<uint32_t>(magnitude) - (112u << 23);
  return {with_sign_of(value, (bits + 0xFFF + (bits >> 13 & 1)) >> 13)};
}

bfloat16_t to_bfloat16(float value, bool saturate) {
  if (std::isnan(value)) return {uint16_t(saturate ? 0 : 0x7FFF)};
  const uint32_t bits = bit_cast<uint32_t>(std::fabs(value));
  const uint32_t rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return {with_sign_of(value, saturate ? std::min(rounded, 0x7F7Fu) : rounded)};
}

hifloat8_t to_hifloat8(float value, bool hybrid, bool saturate) {
  if (std::isnan(value)) return {uint8_t(saturate ? 0 : kNanCode)};
  const uint32_t rounded = round_magnitude(bit_cast<uint32_t>(std::fabs(value)), hybrid);
  if (rounded == 0) return {0};
  const bool overflows = rounded > uint32_t(kHighestExponent + 127) << 23;
  const uint8_t code = overflows ? saturate ? kLargestCode : kInfCode : tables.codes[rounded >> 20];
  return {uint8_t(std::signbit(value) ? code | 0x80 : code)};
}

}  // namespace lowp::model
