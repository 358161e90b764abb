#include "cpu/scales.h"

#include <algorithm>
#include <numeric>

namespace lowp {
namespace {

// Calls body(index, scale) for `count` indices from `first`, along one dimension of a scale.
template <class Body>
void for_each_scale(const float* scales, int64_t stride, int64_t block, int64_t first,
                    int64_t count, Body body) {
  scales += first / block * stride;
  if (block == 1) {
    for (int64_t i = 0; i < count; ++i) body(i, scales[i * stride]);
    return;
  }
  for (int64_t i = 0, end = block - first % block, index = 0; i < count; ++index) {
    const float scale = scales[index * stride];
    for (const int64_t stop = std::min(end, count); i < stop; ++i) body(i, scale);
    end = i + block;
  }
}

}  // namespace

int64_t common_run(const Scale& a, const Scale& b) {
  return std::gcd(varies_along_k(a) ? a.k_block : 0, varies_along_k(b) ? b.k_block : 0);
}

Span blocks_of(const Scale& scale, const Span& span) {
  const int64_t row = span.row / scale.row_block, k0 = span.k0 / scale.k_block;
  return {row, (span.row + span.rows - 1) / scale.row_block - row + 1, k0,
          (span.k0 + span.k - 1) / scale.k_block - k0 + 1};
}

Strided matrix_of(const Scale& scale, const Span& blocks) {
  const float* first = scale.data + blocks.row * scale.row_stride + blocks.k0 * scale.k_stride;
  return {reinterpret_cast<const char*>(first), DType::kFloat32, scale.row_stride, scale.k_stride};
}

void find_segments(const Scale& a, const Scale& b, int64_t k0, int64_t k,
                   std::vector<Segment>& segments) {
  segments.clear();
  int64_t a_end = a.k_block - k0 % a.k_block, b_end = b.k_block - k0 % b.k_block;
  for (Segment next = {}; next.end < k;) {
    next.end = int32_t(std::min({a_end, b_end, k}));
    segments.push_back(next);
    if (next.end == a_end) a_end += a.k_block, ++next.a_block;
    if (next.end == b_end) b_end += b.k_block, ++next.b_block;
  }
}

void read_scales(const Scale& scale, int64_t row, int64_t count, int64_t k, float* out) {
  for_each_scale(scale.data + k / scale.k_block * scale.k_stride, scale.row_stride, scale.row_block,
                 row, count, [=](int64_t i, float value) { out[i] = value; });
}

void scale_row(const Scale& scale, int64_t row, int64_t k0, int64_t count, float* values) {
  for_each_scale(scale.data + row / scale.row_block * scale.row_stride, scale.k_stride,
                 scale.k_block, k0, count, [=](int64_t i, float value) { values[i] *= value; });
}

}  // namespace lowp
