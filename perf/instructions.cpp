// Does one piece of work between two calls of `mark`, for perf/instructions.py to count.
//
//   instructions TIER WORK ROWS COLUMNS [ROWS_OF_A]
#include <algorithm>
#include <cstring>
#include <functional>
#include <map>

#include "cpu/adamw.h"
#include "cpu/cast.h"
#include "cpu/codec.h"
#include "cpu/matmul.h"
#include "cpu/tiers.h"

using namespace lowp;

extern "C" __attribute__((noinline)) void mark() { __asm__ volatile("nop" ::: "memory"); }

// The byte is an ordinary number in every type. No kernel of these tiers branches on a finite
// value.
static Tensor matrix(DType dtype, int64_t rows, int64_t columns) {
  const int64_t bytes = rows * columns * size_of(dtype);
  char* data = static_cast<char*>(std::aligned_alloc(kCacheLine, round_up(bytes, kCacheLine)));
  std::memset(data, 0x3C, bytes);
  return {data, dtype, {rows, columns}, {columns, 1}};
}

int main(int count, char** arguments) {
  set_tier(arguments[1]);
  const int64_t n = std::stoi(arguments[3]), k = std::stoi(arguments[4]);
  const int64_t m = count > 5 ? std::stoi(arguments[5]) : 1;
  const auto bfloat16 = [](int64_t rows, int64_t columns) {
    return matrix(DType::kBFloat16, rows, columns);
  };
  const auto floats = [](int64_t rows, int64_t columns) {
    return matrix(DType::kFloat32, rows, columns);
  };
  const Tensor x = bfloat16(n, k), a = bfloat16(m, k), out = bfloat16(m, n), grad = bfloat16(n, k);
  const Tensor codes = matrix(DType::kCodes, n, k), across = matrix(DType::kCodes, k, n);
  const Tensor e4m3 = matrix(DType::kE4m3, n, k), int8 = matrix(DType::kInt8, n, k);
  const Tensor half = matrix(DType::kFloat16, n, k);
  const Tensor scale = floats(n, 1), columns = floats(1, n), groups = floats(n, k / 128);
  const Tensor blocks[] = {floats(n, k / kMomentBlock), floats(n, k / kMomentBlock)};
  const Tensor factors = floats(1, 8);
  const std::map<std::string, std::function<void()>> works = {
      {"matmul", [&] { matmul({a, codes, {}, scale, {}, "NT", out}); }},
      {"matmul-groups", [&] { matmul({a, codes, {}, groups, {}, "NT", out}); }},
      {"matmul-nn", [&] { matmul({a, across, {}, columns, {}, "NN", out}); }},
      {"matmul-e4m3", [&] { matmul({a, e4m3, {}, scale, {}, "NT", out}); }},
      {"matmul-int8", [&] { matmul({a, int8, {}, scale, {}, "NT", out}); }},
      {"amax", [&] { amax(x, {}, scale); }},
      {"quantize", [&] { quantize(x, 15, false, {}, codes, scale); }},
      {"quantize-float16", [&] { quantize(half, 15, false, {}, codes, scale); }},
      {"quantize-hybrid", [&] { quantize(x, 15, true, {}, codes, scale); }},
      {"quantize-stochastic", [&] { quantize(x, 15, false, {}, codes, scale, 1); }},
      {"quantize-e4m3", [&] { cast(x, ScaleRule::kQuotient, 448, {}, e4m3, scale); }},
      {"dequantize", [&] { dequantize(codes, scale, x); }},
      {"adamw", [&] { adamw_step(x, grad, codes, blocks[0], across, blocks[1], factors, 1); }},
  };
  const auto& work = works.at(arguments[2]);
  mark();
  work();
  mark();
}
