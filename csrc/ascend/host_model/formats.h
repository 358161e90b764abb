// The narrow types, and the hardware's conversions as its documentation states them.
//
// This shares nothing with csrc/common/hifloat8.h, so that one mistake cannot hide in both.
#pragma once

#include <cstdint>
#include <cstring>

struct half {
  uint16_t bits;
};
struct bfloat16_t {
  uint16_t bits;
};
struct hifloat8_t {
  uint8_t bits;
};

namespace lowp::model {

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float to_float(float value) { return value; }
inline float to_float(bfloat16_t value) { return bit_cast<float>(uint32_t(value.bits) << 16); }
float to_float(half value);
float to_float(hifloat8_t value);

// Saturation turns NaN into 0, and Inf or an overflow into the largest finite value.
half to_half(float value, bool saturate);
bfloat16_t to_bfloat16(float value, bool saturate);
hifloat8_t to_hifloat8(float value, bool hybrid, bool saturate);

}  // namespace lowp::model
