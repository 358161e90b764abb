// Picks the kernels and the blocking for a product. Sizes suit 32 KiB of L1 and 1 MiB of L2.
#include <algorithm>
#include <cmath>

#include "cpu/product.h"

namespace lowp {
namespace {

constexpr int64_t kRowUnit = 16;     // whole panels on every tier
constexpr int64_t kTileWidth = 48;   // whole tiles on every tier
constexpr int64_t kWideBlock = 192;  // whole tiles and whole cache lines of codes

// Measured on AVX2, packing costs more and a long step of K less than on the other tiers.
bool is_avx2(const Engine& engine) { return engine.lanes == 8; }

// Whether a's float32 values can take b's scale. All rows of b must share it. For a float a, it
// must also be no larger than a code can be, or it could overflow a product that is finite.
bool a_can_take_b_scale(const Product& product) {
  const Scale& scale = product.b.scale;
  if (scale.row_stride != 0) return false;
  if (is_coded(product.a.dtype)) return true;
  float largest = 0;
  for (int64_t i = 0, blocks = ceil_div(product.k, scale.k_block); i < blocks; ++i) {
    largest = std::max(largest, std::abs(scale.data[i * scale.k_stride]));
  }
  return largest <= 0x1p15f;
}

bool can_stream(const Product& product, const Engine& engine) {
  if (!engine.own.stream[0]) return false;
  const Scale &a = product.a.scale, &b = product.b.scale;
  if (engine.depth == 2) return common_run(a, b) % kStreamPiece == 0;
  return common_run(kNoScale, b) % kStreamPiece == 0 || a_can_take_b_scale(product);
}

Method choose_method(const Product& product, const Engine& engine) {
  const Operand& b = product.b;
  const int64_t m = product.m;
  if (product.k == 0) return Method::kNoSums;
  // The thin kernels decode b once for each call, which pays up to a call and a half.
  const bool thin = m <= engine.tile_rows * 3 / 2;
  if (b.runs_across_k()) return thin && m <= kMaxTileRows ? Method::kAxpy : Method::kBlocked;
  // Streaming transposes its sums. A long K pays for that, and so does not having to pack b.
  const bool streaming_pays = m > engine.tile_rows && product.k >= std::min<int64_t>(8 * m, 1024);
  if (streaming_pays && can_stream(product, engine)) return Method::kStream;
  // There is room to stage either the codes or their scales.
  const bool both_strided = b.is_strided() && b.scale.k_stride > 1;
  const bool by_dots = thin || (is_avx2(engine) && m <= 2 * engine.tile_rows);
  return by_dots && !both_strided ? Method::kDot : Method::kBlocked;
}

// Whether a method can scale partial sums over runs of this length, for less than scaling values.
bool sums_pay(Method method, const Engine& engine, int64_t run) {
  if (method == Method::kDot) return run % 4 == 0;
  if (method == Method::kAxpy) return run % engine.depth == 0;
  if (method == Method::kStream) return true;
  return run >= (engine.depth == 2 ? 8 : 32);
}

// Only partial sums can take a scale that varies along K and leave the values in bfloat16.
const Engine& choose_engine(const Product& product, const Kernels& kernels) {
  const DType type = product.a.dtype;
  const Engine* narrow = kernels.bfloat16;
  if (!narrow || (!is_coded(type) && type != DType::kBFloat16)) return kernels.float32;
  const int64_t run = common_run(product.a.scale, product.b.scale);
  return run == 0 || sums_pay(choose_method(product, *narrow), *narrow, run) ? *narrow
                                                                             : kernels.float32;
}

void choose_scaling(const Product& product, Plan& plan) {
  const Scale &a = product.a.scale, &b = product.b.scale;
  const auto early = [&](int64_t run) {
    return sums_pay(plan.method, *plan.engine, run) ? Scaling::kPartialSums : Scaling::kValues;
  };
  plan.a_scaling = plan.b_scaling = early(common_run(a, b));
  // Float32 rows of a take a scale for next to nothing, while they are fewer than those of b.
  if (plan.engine->depth == 1 &&
      (plan.method != Method::kBlocked || plan.b_scaling == Scaling::kValues)) {
    plan.a_scaling = Scaling::kValues;
    plan.b_scaling = a_can_take_b_scale(product) ? Scaling::kValuesOfA : early(b.k_block);
  }
  if (!varies_along_k(a)) plan.a_scaling = Scaling::kResult;
  if (!varies_along_k(b)) plan.b_scaling = Scaling::kResult;
}

void choose_blocking(const Product& product, Plan& plan) {
  const auto set = [&](int64_t rows, int64_t columns, int64_t column_step, int64_t k_words) {
    plan.part_rows = rows;
    plan.part_columns = columns;
    plan.column_step = column_step;
    plan.k_step = k_words * plan.engine->depth;
  };
  const int64_t m = product.m;
  if (plan.method == Method::kNoSums) return set(256, 4096, 0, 0);
  if (plan.method == Method::kAxpy) return set(m, 4096, 0, 2048);
  if (plan.method == Method::kDot && is_avx2(*plan.engine)) return set(m, 1024, 0, 4096);
  // The rows of a stay in L1.
  if (plan.method == Method::kDot) return set(m, 1024, 0, m <= 2 ? 4096 : m <= 4 ? 2048 : 1024);
  if (plan.method == Method::kStream) return set(64, 1024, 0, 2048);
  // With a short K the time goes into writing the result, so it is written in long runs.
  if (product.k <= 64) return set(256, 6 * kWideBlock, 6 * kWideBlock, 64);
  // With few rows the time goes into fetching b, so it is read in long runs.
  if (m <= 96 && product.b.runs_across_k()) return set(m, 768, 2 * kWideBlock, 128);
  if (m <= 96) return set(m, 768, kTileWidth, 512);
  if (is_avx2(*plan.engine) && !product.b.runs_across_k())
    return set(512, 8 * kWideBlock, 2 * kTileWidth, 576);
  // If K goes by in one step, no sums are kept, and a part can be as wide as it likes.
  if (product.k <= 384 * plan.engine->depth) return set(256, 8 * kWideBlock, kWideBlock, 384);
  set(256, 3 * kWideBlock, kWideBlock, 256);
}

// Evens out the parts, and makes enough of them for the workers to finish together.
void balance_parts(const Product& product, int64_t workers, Plan& plan) {
  const bool by_tiles = plan.method == Method::kBlocked && !product.b.runs_across_k();
  const int64_t column_unit = by_tiles ? kTileWidth : kCacheLine;
  // A lone panel is streamed in another order than a pair, so pairs stay together.
  const int64_t row_unit = plan.method == Method::kStream ? 2 * kRowUnit : kRowUnit;
  int64_t down = ceil_div(product.m, plan.part_rows);
  int64_t across = ceil_div(product.n, plan.part_columns);
  const auto rows = [&] { return round_up(ceil_div(product.m, down), row_unit); };
  const auto columns = [&] { return round_up(ceil_div(product.n, across), column_unit); };
  const auto parts = [&] { return ceil_div(product.m, rows()) * ceil_div(product.n, columns()); };
  while (parts() % workers != 0 && parts() < 8 * workers) {
    const bool can_split_rows = rows() > row_unit, can_split_columns = columns() > column_unit;
    if (!can_split_rows && !can_split_columns) break;
    ++(can_split_rows && (!can_split_columns || rows() > columns()) ? down : across);
  }
  plan.part_rows = rows();
  plan.part_columns = columns();
}

}  // namespace

Product in_fastest_order(const Product& product, const Kernels& kernels) {
  // The result has to be transposed, which a long K pays for.
  if (!is_coded(product.a.dtype) || product.m < 4 * product.n || product.k < 256) {
    return product;
  }
  Product mirrored = product;
  std::swap(mirrored.a, mirrored.b);
  std::swap(mirrored.m, mirrored.n);
  mirrored.mirrored = true;
  const Method method = choose_method(mirrored, choose_engine(mirrored, kernels));
  return method != Method::kBlocked || mirrored.m <= kTileWidth ? mirrored : product;
}

Plan make_plan(const Product& product, const Kernels& kernels, int64_t workers) {
  Plan plan = {};
  plan.kernels = &kernels;
  plan.engine = &choose_engine(product, kernels);
  plan.method = choose_method(product, *plan.engine);
  choose_scaling(product, plan);
  choose_blocking(product, plan);
  balance_parts(product, workers, plan);
  return plan;
}

}  // namespace lowp
