// The tiling's promises, over shapes far beyond what the host model could run.
#include "ascend/host/tiling.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

using namespace lowp;
using namespace lowp::ascend;

#define EXPECT(condition)                                                                       \
  if (++checks, !(condition)) {                                                                 \
    std::printf("line %d: %s, for %ld, %ld, %ld on %ld cores\n", __LINE__, #condition, a, b, c, \
                cores);                                                                         \
    std::exit(1);                                                                               \
  }

namespace {

constexpr int64_t kSizes[] = {1,    2,    31,    32,    33,    100,   128,   129,          257,
                              1025, 4096, 16384, 16385, 32768, 32769, 70001, (1 << 20) + 1};
long checks = 0;

int64_t pitch(int64_t columns) { return ceil_div(columns, kPitchStep) * kPitchStep; }

void check_codec(int64_t a, int64_t b, int64_t c, DType type, int64_t cores) {
  const CodecPlan plan = plan_codec({a, b, c}, type, cores);
  const Tiling& t = plan.tiling;
  EXPECT(t.matrices * t.rows * t.columns == a * b * c);
  EXPECT(t.tile_rows >= 1 && t.tile_rows <= 4095 && t.tile_columns >= 1);
  EXPECT(t.tile_rows * pitch(t.tile_columns) * size_of(type) <= kCodecTileBytes);
  EXPECT((t.per_column ? t.tile_columns : t.tile_rows) <= kTileScales);
  EXPECT(plan.strips * plan.strip_length ==
         t.matrices * ceil_div(t.rows, t.tile_rows) * ceil_div(t.columns, t.tile_columns));
  EXPECT((plan.strip_length == 1) == ((t.per_column ? t.tile_rows : t.tile_columns) == b));
  EXPECT(c > 1 || b * size_of(type) > kCodecTileBytes || plan.strip_length == 1);

  const AmaxParts parts = plan_amax_parts(plan, cores);
  EXPECT(parts.count * parts.tiles_each >= plan.strip_length);
  EXPECT((parts.count - 1) * parts.tiles_each < plan.strip_length);
  EXPECT(parts.count == 1 || t.per_column || t.tile_rows == 1);
  EXPECT(parts.count == 1 || plan.strips * parts.count <= cores);
  EXPECT(4 * plan.strips * parts.count > std::min(cores, plan.strips * plan.strip_length));
  // The second launch ends it.
  EXPECT(plan_codec({a, parts.count, c}, DType::kFloat32, cores).strip_length == 1);
}

// Codes on the cube, and then widened ones beside each kind of `a`, with and without fine scales.
constexpr OperandShape kCodes = {1, 1, false}, kWidened = {1, 1, true}, kFolded = {1, 3, true};
constexpr OperandShape kOperands[][2] = {{kCodes, kCodes},
                                         {{2, 1, false}, kWidened},
                                         {{2, 2, true}, kWidened},
                                         {{4, 3, true}, kWidened},
                                         {kFolded, kFolded}};

CubeTiling plan(int64_t groups, int64_t rows, int64_t columns, const OperandShape* operands,
                bool has_runs, int64_t cores) {
  const OperandShape &a = operands[0], &b = operands[1];
  return plan_product(
      {groups, rows, groups * rows, columns, a, b, b.is_widened ? 2 : 1, has_runs, b.terms == 3},
      cores);
}

void check_product(int64_t a, int64_t b, int64_t c, const OperandShape* operands, bool has_runs,
                   int64_t cores) {
  const CubeTiling t = plan(c, a, b, operands, has_runs, cores);
  const bool is_widened = operands[1].is_widened;
  const int64_t lines = t.tile_rows * operands[0].terms + t.tile_columns * operands[1].terms;
  for (int32_t side : {t.tile_rows, t.tile_columns, t.chunk_depth})
    EXPECT(side > 0 && side % 32 == 0);
  EXPECT(std::max(t.tile_rows, t.tile_columns) <= kLongestSide);
  EXPECT(t.chunk_depth <= (operands[1].terms == 3 ? kLongestSide : kDeepestChunk));
  EXPECT(4 * t.tile_rows * t.tile_columns * (has_runs ? 2 : 1) <= kL0cBytes);
  EXPECT(2 * lines * t.chunk_depth * (is_widened ? 2 : 1) <= kL1Bytes);
  EXPECT(!is_widened || t.tile_rows >= std::min<int64_t>(a * c, 256));  // codes are read once
  EXPECT(2 * c * ceil_div(a, t.tile_rows) * ceil_div(b, t.tile_columns) >=
         std::min(cores, ceil_div(b, 32)));
}

// The tiles of some common shapes.
void check_examples(int64_t a, int64_t b, int64_t c, int64_t cores) {
  const Tiling rows = plan_codec({a, b, 1}, DType::kBFloat16, cores).tiling;
  EXPECT(rows.tile_rows == 8 && rows.tile_columns == 4096);
  const CodecPlan columns = plan_codec({1, a, b}, DType::kBFloat16, cores);
  EXPECT(columns.tiling.tile_rows == 128 && columns.tiling.tile_columns == 256);
  EXPECT(plan_amax_parts(columns, cores).count == 4);
  EXPECT(plan_amax_parts(plan_codec({1, a * b, 1}, DType::kBFloat16, cores), cores).count == 64);
  const CubeTiling square = plan(1, a, b, kOperands[0], false, cores / 2);
  EXPECT(square.tile_rows == 256 && square.tile_columns == 256 && square.chunk_depth == 512);
  const CubeTiling thin = plan(1, 1, b, kOperands[1], false, cores / 2);
  EXPECT(thin.tile_rows == 32 && thin.tile_columns == 128);
}

}  // namespace

int main() {
  for (int64_t cores : {1, 5, 32, 48, 64}) {
    for (int64_t a : kSizes) {
      for (int64_t b : kSizes) {
        for (int64_t c : kSizes) {
          for (DType type : {DType::kFloat32, DType::kBFloat16}) check_codec(a, b, c, type, cores);
          for (const auto& operands : kOperands) {
            for (bool has_runs : {false, true}) check_product(a, b, c, operands, has_runs, cores);
          }
        }
      }
    }
  }
  check_codec(1, int64_t(1) << 35, 1, DType::kBFloat16, 64);
  if (kHasHif8) check_examples(4096, 4096, 4096, 64);
  std::printf("%ld", checks);
}
