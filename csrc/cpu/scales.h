// Finding and reading the scales of a matmul's operands.
#pragma once

#include <vector>

#include "cpu/memory.h"

namespace lowp {

inline constexpr float kOne = 1;
inline constexpr Scale kNoScale = {&kOne, 0, 0, kEndless, kEndless};

inline bool varies_along_k(const Scale& scale) { return scale.k_stride != 0; }

inline Scale on_partial_sums(const Scale& scale, Scaling scaling) {
  return scaling == Scaling::kPartialSums ? scale : kNoScale;
}

// The longest run that tiles K without either scale changing within it, or 0 if neither varies.
int64_t common_run(const Scale& a, const Scale& b);

// The blocks that a span touches, and their scales.
Span blocks_of(const Scale& scale, const Span& span);
Strided matrix_of(const Scale& scale, const Span& blocks);

void find_segments(const Scale& a, const Scale& b, int64_t k0, int64_t k,
                   std::vector<Segment>& segments);

// Writes the scales that `count` rows from `row` have at `k`.
void read_scales(const Scale& scale, int64_t row, int64_t count, int64_t k, float* out);

// Multiplies `count` values of one row, from `k0`, by their scales.
void scale_row(const Scale& scale, int64_t row, int64_t k0, int64_t count, float* values);

}  // namespace lowp
