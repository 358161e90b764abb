// Picks the kernels and the blocking for a product. Sizes suit 32 KiB of L1 and 1 MiB of L2.
#include <algorithm>
#include <numeric>

#include "cpu/product.h"

namespace lowp {
namespace {

constexpr int64_t kShortestSegment = 32;
constexpr int64_t kRowUnit = 16;     // whole panels on every tier
constexpr int64_t kTileWidth = 48;   // whole tiles on every tier
constexpr int64_t kWideBlock = 384;  // whole tiles and whole cache lines of codes

// The longest run of K over which neither scale changes, or 0 if that is all of K.
int64_t common_segment(const Product& product) {
  const auto block = [](const Operand& x) {
    return x.scale_varies_along_k() ? x.scale.k_block : 0;
  };
  return std::gcd(block(product.a), block(product.b));
}

Method choose_method(const Product& product, const Engine& engine, int64_t segment) {
  if (product.k == 0) return Method::kNoSums;
  // The thin kernels decode b once for each call, which pays up to a call and a half.
  if (product.b.runs_across_k()) {
    return product.m <= kMaxAxpyRows * 3 / 2 && segment == 0 ? Method::kAxpy : Method::kBlocked;
  }
  const bool scales_fit = !product.a.scale_varies_along_k() && segment % kCacheLine == 0;
  const bool thin = product.m <= engine.tile_rows * 3 / 2 && product.b.k_stride == 1;
  if (thin && scales_fit) return Method::kDot;
  // Streaming multiplies whole panels of rows, so it needs them nearly full.
  const bool fills_panels =
      product.m <= 128 && round_up(product.m, kRowUnit) <= product.m * 9 / 8 + 2;
  const bool streams = engine.stream[0] && product.b.k_stride == 1 && segment == 0;
  return streams && fills_panels ? Method::kStream : Method::kBlocked;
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
  // The rows of a stay in L1.
  if (plan.method == Method::kDot) return set(m, 1024, 0, m <= 2 ? 4096 : m <= 4 ? 2048 : 1024);
  if (plan.method == Method::kStream) return set(m, m <= 64 ? 1024 : 512, 0, m <= 32 ? 2048 : 1024);
  // With few rows the time goes into fetching b, so it is read in long runs.
  if (m <= 96 && product.b.runs_across_k()) return set(m, 768, kWideBlock, 128);
  if (m <= 96) return set(m, 768, kTileWidth, 512);
  set(256, kWideBlock, kWideBlock, 128);
}

// Evens out the parts, and makes enough of them for the workers to finish together.
void balance_parts(const Product& product, int64_t workers, Plan& plan) {
  const bool by_tiles = plan.method == Method::kBlocked && !product.b.runs_across_k();
  const int64_t column_unit = by_tiles ? kTileWidth : kCacheLine;
  int64_t down = ceil_div(product.m, plan.part_rows);
  int64_t across = ceil_div(product.n, plan.part_columns);
  const auto rows = [&] { return round_up(ceil_div(product.m, down), kRowUnit); };
  const auto columns = [&] { return round_up(ceil_div(product.n, across), column_unit); };
  const auto parts = [&] { return ceil_div(product.m, rows()) * ceil_div(product.n, columns()); };
  while (parts() % workers != 0 && parts() < 8 * workers) {
    const bool can_split_rows = rows() > kRowUnit, can_split_columns = columns() > column_unit;
    if (!can_split_rows && !can_split_columns) break;
    ++(can_split_rows && (!can_split_columns || rows() > columns()) ? down : across);
  }
  plan.part_rows = rows();
  plan.part_columns = columns();
}

}  // namespace

Plan make_plan(const Product& product, const Kernels& kernels, int64_t workers) {
  const int64_t segment = common_segment(product);
  Plan plan = {};
  plan.kernels = &kernels;
  plan.scaling = segment == 0                      ? Scaling::kResult
                 : segment % kShortestSegment == 0 ? Scaling::kPartialSums
                                                   : Scaling::kOperands;
  const bool exact_in_bfloat16 =
      plan.scaling != Scaling::kOperands &&
      (product.a.dtype == DType::kCodes || product.a.dtype == DType::kBFloat16);
  plan.engine = kernels.bfloat16 && exact_in_bfloat16 ? kernels.bfloat16 : &kernels.float32;
  plan.method = choose_method(product, *plan.engine, segment);
  choose_blocking(product, plan);
  plan.segment =
      plan.scaling == Scaling::kPartialSums ? std::gcd(segment, plan.k_step) : plan.k_step;
  balance_parts(product, workers, plan);
  return plan;
}

}  // namespace lowp
