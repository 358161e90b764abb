// Stochastic rounding, as docs/format.md specifies it. `Word` is uint32_t or a vector of it.
#pragma once

#include "common/hifloat8.h"

namespace lowp::hif8 {

constexpr int kNoiseBits = 20;

// An element's counter is its index times kStride, plus `start`. So a walk only adds.
struct NoiseKey {
  static constexpr uint32_t kStride = 0x9E3779B9;
  uint32_t start, mask;
};

// SplitMix64's mix, so that successive seeds give unrelated keys.
static constexpr NoiseKey key_of(uint64_t seed) {
  seed += 0x9E3779B97F4A7C15;
  seed = (seed ^ seed >> 30) * 0xBF58476D1CE4E5B9;
  seed = (seed ^ seed >> 27) * 0x94D049BB133111EB;
  seed ^= seed >> 31;
  return {uint32_t(seed), uint32_t(seed >> 32)};
}

// Only the high bits of the result are well mixed.
template <class Word>
static constexpr Word noise_of(Word counter, uint32_t mask) {
  counter = (counter ^ counter >> 16) * 0x21F0AAADu ^ mask;
  return (counter ^ counter >> 15) * 0x735A2D97u;
}

// Doubles `value` for each of the top three mantissa bits that a magnitude drops. Binades below the
// smallest value are taken to go on, with no mantissa.
template <class Int>
static constexpr Int times_step(Int value, Int magnitude) {
  const Int exponent = (magnitude >> 23) - 127;
  const Int distance = exponent < 0 ? -exponent : exponent;
  for (int i = 0; i < 3; ++i) value += distance >= 4 << i ? value : Int{};
  return value;
}

}  // namespace lowp::hif8
