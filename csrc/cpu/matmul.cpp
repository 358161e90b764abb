// Turns each op into a list of products, and spreads their parts over the threads.
#include "cpu/matmul.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "cpu/epilogue.h"
#include "cpu/threads.h"
#include "cpu/tiers.h"

namespace lowp {
namespace {

constexpr double kWorkPerThread = 1 << 21;  // multiply-adds
constexpr int64_t kMostSpareRows = 6;

// Reading b or writing the result costs about as much as this many more rows or this much more K.
double work_of(const Product& product) {
  return (product.m + 8.0) * product.n * (product.k + 32.0);
}

void compute(const Product& product, const Plan& plan, Part part) {
  if (plan.method == Method::kNoSums) return write_bias(product, plan, part);
  if (plan.method == Method::kDot) return multiply_by_dots(product, plan, part);
  if (plan.method == Method::kAxpy) return multiply_by_axpy(product, plan, part);
  if (plan.method == Method::kBlocked) return multiply_blocked(product, plan, part);
  // Streaming multiplies whole panels, so a few rows past the last are a thin product of their own.
  Product spare = product;
  spare.m = part.rows % plan.engine->lanes;
  if (spare.m > 0 && spare.m <= kMostSpareRows) {
    part.rows -= spare.m;
    compute(product, make_plan(spare, *plan.kernels, 1),
            {part.row + part.rows, spare.m, part.column, part.columns});
  }
  if (part.rows > 0) multiply_streamed(product, plan, part);
}

Part part_at(const Product& product, const Plan& plan, int64_t index) {
  const int64_t down = ceil_div(product.m, plan.part_rows);
  const int64_t row = index % down * plan.part_rows, column = index / down * plan.part_columns;
  return {row, std::min(plan.part_rows, product.m - row), column,
          std::min(plan.part_columns, product.n - column)};
}

void run(std::vector<Product> products) {
  const Kernels& kernels = current_kernels();
  for (Product& product : products) product = in_fastest_order(product, kernels);
  double work = 0;
  for (const Product& product : products) work += work_of(product);
  const int64_t workers = workers_for(work, kWorkPerThread);

  std::vector<Plan> plans;
  Sizes first_task;
  first_task.reserve(products.size() + 1);
  first_task.push_back(0);
  for (const Product& product : products) {
    const int64_t share = int64_t(std::ceil(work_of(product) / work * workers));
    const Plan& plan = plans.emplace_back(make_plan(product, kernels, share));
    first_task.push_back(first_task.back() + ceil_div(product.m, plan.part_rows) *
                                                 ceil_div(product.n, plan.part_columns));
  }
  std::atomic<int64_t> next_task{0};
  const auto take_tasks = [&](int64_t) {
    size_t i = 0;
    for (int64_t task = next_task++; task < first_task.back(); task = next_task++) {
      while (task >= first_task[i + 1]) ++i;
      compute(products[i], plans[i], part_at(products[i], plans[i], task - first_task[i]));
    }
  };
  run_workers(std::min(workers, first_task.back()), std::cref(take_tasks));
}

// The last two dimensions of `data`, of which `k_is_last` says which one is summed over.
Operand operand_of(const Tensor& data, const std::optional<Tensor>& scale, bool k_is_last,
                   int64_t expert = 0) {
  const size_t last = data.sizes.size() - 1;
  const size_t k_dim = k_is_last ? last : last - 1, row_dim = k_is_last ? last - 1 : last;
  Operand operand = {data.data + expert * data.strides[0] * size_of(data.dtype), data.dtype,
                     data.strides[row_dim], data.strides[k_dim]};
  if (!scale || data.numel() == 0) return operand;
  const auto stride = [&](size_t dim) { return scale->sizes[dim] == 1 ? 0 : scale->strides[dim]; };
  const auto block = [&](size_t dim) {
    return stride(dim) == 0 ? kEndless : data.sizes[dim] / scale->sizes[dim];
  };
  operand.scale = {reinterpret_cast<const float*>(scale->data) + expert / block(0) * stride(0),
                   stride(row_dim), stride(k_dim), block(row_dim), block(k_dim)};
  return operand;
}

Product product_of(const MatmulArgs& args, int64_t expert = 0) {
  const bool a_k_is_last = args.layout[0] == 'N', b_k_is_last = args.layout[1] == 'T';
  Product product = {};
  product.a = operand_of(args.a, args.a_scale, a_k_is_last);
  product.b = operand_of(args.b, args.b_scale, b_k_is_last, expert);
  product.m = args.a.sizes[a_k_is_last ? 0 : 1];
  product.k = args.a.sizes[a_k_is_last ? 1 : 0];
  product.n = args.out.sizes.back();
  if (const auto& bias = args.bias) {
    const char* data = bias->data + expert * bias->strides[0] * size_of(bias->dtype);
    product.bias = {data, bias->dtype, 0, bias->strides.back()};
  }
  product.out = args.out.data;
  product.out_dtype = args.out.dtype;
  return product;
}

// Along the dimension that groups split, a scale's blocks are single rows or the whole.
void skip(Operand& operand, int64_t rows, int64_t k) {
  operand.data = operand.from(rows, k).data;
  operand.scale.data += rows * operand.scale.row_stride + k * operand.scale.k_stride;
}

Product group_of_rows(const MatmulArgs& args, int64_t expert, int64_t start, int64_t end) {
  Product product = product_of(args, expert);
  skip(product.a, start, 0);
  product.m = end - start;
  product.out += start * product.n * size_of(product.out_dtype);
  return product;
}

Product group_of_k(const MatmulArgs& args, int64_t expert, int64_t start, int64_t end) {
  Product product = product_of(args);
  skip(product.a, 0, start);
  skip(product.b, 0, start);
  product.k = end - start;
  product.out += expert * product.m * product.n * size_of(product.out_dtype);
  return product;
}

Product zero_rows(const Tensor& out, int64_t start) {
  Product product = {};
  product.m = out.sizes[0] - start;
  product.n = out.sizes[1];
  product.out = out.data + start * product.n * size_of(out.dtype);
  product.out_dtype = out.dtype;
  return product;
}

}  // namespace

void matmul(const MatmulArgs& args) {
  if (args.out.numel() == 0) return;
  advise_huge_pages(args.out);
  run({product_of(args)});
}

void grouped_matmul(const MatmulArgs& args, const Sizes& ends) {
  if (args.out.numel() == 0) return;
  advise_huge_pages(args.out);
  const bool splits_k = args.layout == "TN";
  const int64_t rows = args.a.sizes[0];
  std::vector<Product> products;
  int64_t start = 0;
  for (size_t expert = 0; expert < ends.size(); ++expert) {
    const int64_t end = std::clamp(ends[expert], start, rows);
    if (splits_k) {
      products.push_back(group_of_k(args, expert, start, end));
    } else if (end > start) {
      products.push_back(group_of_rows(args, expert, start, end));
    }
    start = end;
  }
  if (!splits_k && start < rows) products.push_back(zero_rows(args.out, start));
  run(std::move(products));
}

}  // namespace lowp
