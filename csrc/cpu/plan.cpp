// Picks the kernels and the blocking for a product. Sizes suit 32 KiB of L1 and 1 MiB of L2.
#include <algorithm>
#include <numeric>
#include <cstdlib>

#include "cpu/product.h"

namespace lowp {
namespace {
int64_t env(const char* n, int64_t d) { const char* v = getenv(n); return v ? atoi(v) : d; }

constexpr int64_t kShortestSegment = 32;
constexpr int64_t kThinKStep = 8192;
constexpr int64_t kRowUnit = 16;  // whole panels on every tier
constexpr int64_t kColumnUnit = 48;  // whole tiles on every tier

// The longest run of K over which neither scale changes, or 0 if that is all of K.
int64_t common_segment(const Product& product) {
  const auto block = [](const Operand& x) { return x.scale_varies_along_k() ? x.scale.k_block : 0; };
  return std::gcd(block(product.a), block(product.b));
}

Method choose_method(const Product& product, int64_t segment) {
  if (product.k == 0) return Method::kNoSums;
  if (product.m > env("THIN", 2 * kMaxThinRows)) return Method::kBlocked;
  if (product.b.runs_across_k()) return segment == 0 ? Method::kAxpy : Method::kBlocked;
  const bool scales_fit = !product.a.scale_varies_along_k() && segment % kCacheLine == 0;
  return product.b.k_stride == 1 && scales_fit ? Method::kDot : Method::kBlocked;
}

void choose_blocking(const Product& product, Plan& plan) {
  if (plan.method != Method::kBlocked) {
    plan.part_rows = plan.method == Method::kNoSums ? 256 : product.m;
    plan.part_columns = plan.method == Method::kDot ? env("DOTN", 512) : env("AXN", 4096);
    plan.k_step = kThinKStep;
    return;
  }
  const bool few_rows = product.m <= env("FEW", 128);
  plan.part_rows = env("MC", 256);
  plan.part_columns = env("NC", 384);
  plan.k_step = env("KC", 256);
  plan.column_step = env("NB", !few_rows ? 384 : product.b.runs_across_k() ? 192 : 48);
}

// Evens out the parts, and makes enough of them for the workers to finish together.
void balance_parts(const Product& product, int64_t workers, Plan& plan) {
  const bool blocked = plan.method == Method::kBlocked;
  const int64_t column_unit = blocked && !product.b.runs_across_k() ? kColumnUnit : blocked ? 192 : kCacheLine;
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
  plan.method = choose_method(product, segment);
  plan.scaling = segment == 0                      ? Scaling::kResult
                 : segment % kShortestSegment == 0 ? Scaling::kPartialSums
                                                   : Scaling::kOperands;
  const bool exact_in_bfloat16 =
      plan.scaling != Scaling::kOperands &&
      (product.a.dtype == DType::kCodes || product.a.dtype == DType::kBFloat16);
  plan.engine = kernels.bfloat16 && exact_in_bfloat16 ? kernels.bfloat16 : &kernels.float32;
  choose_blocking(product, plan);
  plan.segment = plan.scaling == Scaling::kPartialSums ? std::gcd(segment, plan.k_step) : plan.k_step;
  balance_parts(product, workers, plan);
  return plan;
}

}  // namespace lowp
