// The tiling's promises, over shapes far beyond what the host model could run.
#include "ascend/host/tiling.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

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

int64_t ceil_div(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }
int64_t pitch(int64_t columns) { return ceil_div(columns, kPitchStep) * kPitchStep; }

void check_codec(int64_t a, int64_t b, int64_t c, DType type, int64_t cores) {
  const CodecPlan plan = plan_codec({a, b, c}, type, cores);
  const Tiling& t = plan.tiling;
  EXPECT(t.matrices * t.rows * t.columns == a * b * c);
  EXPECT(t.tile_rows >= 1 && t.tile_rows <= 4095 && t.tile_columns >= 1);
  EXPECT(t.tile_rows * pitch(t.tile_columns) * size_of(type) <= kCodecTileBytes);
  EXPECT((t.per_column ? t.tile_columns : t.tile_rows) <= kTileScales);
  EXPECT(plan.strips * plan.strip_length ==
         t.matrices * tile_count({t.tile_rows, t.tile_columns}, t.rows, t.columns));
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

void check_matmul(int64_t a, int64_t b, int64_t c, DType type, int64_t cores) {
  const CubeTiling t = plan_multiply(1, a, b, c, type, cores);
  const int64_t block = int64_t(t.block_depth) * size_of(type);
  EXPECT(std::min({t.tile_rows, t.tile_columns, t.block_depth, t.steps}) > 0);
  EXPECT(t.tile_rows % 32 == 0 && t.tile_columns % 32 == 0 && t.block_depth % 32 == 0);
  EXPECT(4 * t.tile_rows * t.tile_columns <= 256 << 10);
  EXPECT(2 * block * std::max(t.tile_rows, t.tile_columns) <= 64 << 10);
  EXPECT(2 * t.steps * block * (t.tile_rows + t.tile_columns) + 8 * t.tile_columns <= 512 << 10);
  EXPECT(2 * tile_count({t.tile_rows, t.tile_columns}, a, b) > cores ||
         std::max(t.tile_rows, t.tile_columns) <= 64);

  const TileShape tile = plan_finish(c, a, b, 2 * cores);
  EXPECT(tile.rows >= 1 && tile.rows * pitch(tile.columns) <= kFinishTileElements);
  EXPECT(tile.columns >= 1 && std::max(tile.rows, tile.columns) <= kTileScales);
}

// The figures that docs/ascend.md quotes.
void check_examples(int64_t a, int64_t b, int64_t c, int64_t cores) {
  const Tiling rows = plan_codec({a, b, 1}, DType::kBFloat16, cores).tiling;
  EXPECT(rows.tile_rows == 8 && rows.tile_columns == 4096);
  const CodecPlan columns = plan_codec({1, a, b}, DType::kBFloat16, cores);
  EXPECT(columns.tiling.tile_rows == 128 && columns.tiling.tile_columns == 256);
  EXPECT(plan_amax_parts(columns, cores).count == 4);
  EXPECT(plan_amax_parts(plan_codec({1, a * b, 1}, DType::kBFloat16, cores), cores).count == 64);
  const CubeTiling square = plan_multiply(1, a, b, c, DType::kCodes, cores / 2);
  EXPECT(square.tile_rows == 256 && square.tile_columns == 256);
  EXPECT(square.block_depth == 128 && square.steps == 3);
  const CubeTiling thin = plan_multiply(1, 1, b, c, DType::kCodes, cores / 2);
  EXPECT(thin.tile_rows == 32 && thin.tile_columns == 128);
}

}  // namespace

int main() {
  for (int64_t cores : {1, 5, 32, 64, 72}) {
    for (int64_t a : kSizes) {
      for (int64_t b : kSizes) {
        for (int64_t c : kSizes) {
          for (DType type : {DType::kFloat32, DType::kBFloat16}) check_codec(a, b, c, type, cores);
          for (DType type : {DType::kFloat32, DType::kBFloat16, DType::kCodes}) {
            check_matmul(a, b, c, type, cores);
          }
        }
      }
    }
  }
  check_codec(1, int64_t(1) << 35, 1, DType::kBFloat16, 64);
  check_examples(4096, 4096, 4096, 64);
  std::printf("%ld", checks);
}
