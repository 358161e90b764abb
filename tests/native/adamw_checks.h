// AdamW steps, against a scalar reading of lowp_ops/_backends/adamw.py.
#pragma once

#include "codec_checks.h"
#include "cpu/adamw.h"

namespace lowp {

// Never fused with a sum.
inline float product_of(float a, float b) {
  const volatile float product = a * b;
  return product;
}

// The 23 random bits of an element.
inline uint32_t adamw_noise(int64_t at, int64_t seed) {
  const uint32_t place = at % kMomentBlock;
  const uint32_t start = hash_of(at - place, seed), slope = hash_of(at - place + 1, seed);
  return ((start >> 12) + place * (slope >> 12)) % (1 << 20) +
         ((start >> 9) + place) % 8 * (1 << 20);
}

// Under it, a block's largest moment would round past the target if nothing held it.
inline int64_t seed_with_the_most_noise(int64_t first) {
  for (int64_t seed = 0;; ++seed) {
    for (int64_t at = first; at < first + kMomentBlock; ++at) {
      if ((adamw_noise(at, seed) & 0xFFFFE) == 0xFFFFE) return seed;
    }
  }
}

// Returns the data and the scales.
inline std::pair<Matrix, Matrix> stored_moment(const Matrix& values, DType dtype, float least,
                                               int64_t seed) {
  const Matrix scale(DType::kFloat32, 1, ceil_div(values.columns, kMomentBlock));
  if (dtype == DType::kFloat32) return {values, scale};
  values.for_each([&](int64_t, int64_t at) {
    const float size = std::abs(values.value(0, at));
    const int64_t block = at / kMomentBlock;
    if (std::isfinite(size) && size > scale.value(0, block)) scale.set(0, block, size);
  });
  scale.with_bits([&](int64_t, int64_t block) {
    const float quotient = scale.value(0, block) / 15;
    return quotient < 0x1p-100f ? 0 : (bit_cast<uint32_t>(quotient) - 4) & ~15u;
  });
  const Matrix codes = Matrix(dtype, 1, values.columns).with_values([&](int64_t, int64_t at) {
    const float own = scale.value(0, at / kMomentBlock);
    const float quotient = values.value(0, at) * (own > 0 ? 1 / own : 0);
    if (!std::isfinite(quotient)) return quotient;
    const float size = std::min(std::abs(quotient), 15.0f);
    const double gap = gap_at(size),
                 last_place = std::ldexp(1.0, std::max(std::ilogb(size), -127) - 23);
    const float rounded =
        std::floor((size + std::fmod(adamw_noise(at, seed) * last_place, gap)) / gap) * gap;
    return std::copysign(rounded < 0x1p-22f ? least : rounded, quotient);
  });
  return {codes, scale};
}

inline void check_adamw(DType param_type, DType grad_type, DType moment_type) {
  constexpr int64_t kCount = 4 * kMomentBlock + 237;
  constexpr AdamWFactors kFactors = {0.9f, 0.1f, 0.9995f, 0.001f, 0.999f, 0.01f, 1e-8f};
  float given[8] = {};
  std::memcpy(given, &kFactors, sizeof kFactors);
  const Tensor factors = {reinterpret_cast<char*>(given), DType::kFloat32, {8}, {1}};
  const bool coded = moment_type == DType::kCodes;
  const auto row_of = [](DType dtype) { return Matrix(dtype, 1, kCount); };
  const Matrix no_scales(DType::kFloat32, 1, 5);
  // The parameter, then each moment with its scales.
  std::vector<Matrix> state = {
      row_of(param_type).with_values([](auto...) { return random_value(); }), row_of(moment_type),
      no_scales, row_of(moment_type), no_scales};
  static const int64_t first_seed = seed_with_the_most_noise(3 * kMomentBlock);
  for (int64_t seed = first_seed; seed < first_seed + 3; ++seed) {
    // The second block stays zero, the third meets Inf and NaN, and the fourth is all its largest.
    const Matrix grad = row_of(grad_type).with_values([](int64_t, int64_t at) {
      const int64_t block = at / kMomentBlock;
      return at == 600    ? INFINITY
             : at == 610  ? NAN
             : block == 1 ? 0
             : block == 3 ? 7
                          : random_value();
    });
    const auto decayed = [&](int moment, int64_t at, float factor) {
      const float scale = coded ? state[moment + 1].value(0, at / kMomentBlock) : 1;
      return product_of(state[moment].value(0, at), scale * factor);
    };
    const Matrix means = row_of(DType::kFloat32).with_values([&](int64_t, int64_t at) {
      return decayed(1, at, kFactors.keep_mean) + product_of(grad.value(0, at), kFactors.take_mean);
    });
    const Matrix roots = row_of(DType::kFloat32).with_values([&](int64_t, int64_t at) {
      const float kept = decayed(3, at, kFactors.keep_rms), own = grad.value(0, at);
      return std::sqrt(product_of(kept, kept) + product_of(own * kFactors.take_square, own));
    });
    const Matrix param = row_of(param_type).with_bits([&](int64_t, int64_t at) {
      const float step =
          means.value(0, at) * kFactors.step_size / (roots.value(0, at) + kFactors.eps);
      const float moved = product_of(state[0].value(0, at), kFactors.decay) - step;
      if (param_type != DType::kBFloat16 || std::isnan(moved)) return bits_of(param_type, moved);
      return (bit_cast<uint32_t>(moved) + adamw_noise(at, seed) % 65536) >> 16;
    });
    const auto [mean, mean_scale] = stored_moment(means, moment_type, 0, seed);
    const auto [rms, rms_scale] = stored_moment(roots, moment_type, 0x1p-22f, seed);
    const std::vector<Matrix> next = {param, mean, mean_scale, rms, rms_scale};
    const auto run = [&](auto& out) {
      const auto scale = [&](int i) {
        return coded ? std::optional<Tensor>(out[i]) : std::nullopt;
      };
      adamw_step(out[0], grad, out[1], scale(2), out[3], scale(4), factors, seed);
    };
    expect("AdamW", next, run, state);
    state = next;
  }
}

}  // namespace lowp
