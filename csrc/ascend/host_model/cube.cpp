#include "ascend/host_model/cube.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace lowp::model {
namespace {

constexpr int64_t kL0Bytes = 64 << 10, kL0cBytes = 256 << 10, kL1Bytes = 512 << 10;

bool is_one_or_two(int64_t value) { return value == 1 || value == 2; }

}  // namespace

void check_cube_tiling(const AscendC::tiling::TCubeTiling& t, int64_t element_bytes) {
  require(
      std::min({t.usedCoreNum, t.M, t.N, t.Ka, t.Kb, t.singleCoreM, t.singleCoreN, t.singleCoreK,
                t.baseM, t.baseN, t.baseK, t.stepM, t.stepN, t.stepKa, t.stepKb}) > 0,
      "a cube tiling has a size below 1");
  require(t.usedCoreNum <= device().cube_cores, "a cube tiling uses more cores than there are");
  // The strictest of the layouts: any side may be the one that lies along a 32-byte fractal.
  const int64_t step = std::max<int64_t>(16, kBlockBytes / element_bytes);
  require(t.baseM % step == 0 && t.baseN % step == 0 && t.baseK % step == 0,
          "a cube tiling's block is not made of whole fractals");
  require(is_one_or_two(t.dbL0A) && is_one_or_two(t.dbL0B) && is_one_or_two(t.dbL0C),
          "a cube tiling has one or two of each L0 buffer");
  const int64_t a_block = element_bytes * t.baseM * t.baseK;
  const int64_t b_block = element_bytes * t.baseN * t.baseK;
  require(a_block * t.dbL0A <= kL0Bytes && b_block * t.dbL0B <= kL0Bytes &&
              int64_t(sizeof(float)) * t.baseM * t.baseN * t.dbL0C <= kL0cBytes,
          "a cube tiling exceeds L0");
  const int64_t output_scales = element_bytes == 1 ? 8 * t.baseN : 0;  // allocated even if unused
  require(a_block * t.depthA1 + b_block * t.depthB1 + output_scales <= kL1Bytes,
          "a cube tiling exceeds L1");
  // Other steps are legal for some K only, and the kernels learn K on the device.
  require(t.stepM == 1 && t.stepN == 1 && t.stepKa == t.stepKb,
          "a cube tiling's steps do not suit every K");
  require((t.depthA1 == t.stepKa || t.depthA1 == 2 * t.stepKa) &&
              (t.depthB1 == t.stepKb || t.depthB1 == 2 * t.stepKb),
          "a cube tiling's depths are not one or two runs of steps");
}

void multiply(const std::vector<float>& a, const std::vector<float>& b, int64_t m, int64_t n,
              int64_t k, float* c, int64_t pitch, bool add) {
  require(pitch >= n, "a matmul's result is wider than its whole matrix");
  const bool saturate = !(core().control >> kUnsaturatedBit & 1);
  std::vector<float> row(n);
  for (int64_t i = 0; i < m; ++i, c += pitch) {
    float* __restrict sums = row.data();
    std::fill_n(sums, n, 0.0f);
    for (int64_t p = 0; p < k; ++p) {
      const float factor = a[i * k + p];
      const float* factors = b.data() + p * n;
      for (int64_t j = 0; j < n; ++j) sums[j] += factor * factors[j];
    }
    touch_global(c, n * sizeof(float), Access::kWrite);
    for (int64_t j = 0; j < n; ++j) {
      if (saturate) sums[j] = std::isnan(sums[j]) ? 0 : std::clamp(sums[j], -FLT_MAX, FLT_MAX);
      c[j] = add ? c[j] + sums[j] : sums[j];
    }
  }
}

}  // namespace lowp::model
