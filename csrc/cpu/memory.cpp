#include "cpu/memory.h"

#include <algorithm>
#include <cstring>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace lowp {
namespace {

template <int64_t kSize>
void gather(const Strided from, int64_t rows, int64_t columns, char* to, int64_t to_stride) {
  const auto copy = [=](int64_t row, int64_t column) {
    const int64_t at = row * from.row_stride + column * from.column_stride;
    std::memcpy(to + (row * to_stride + column) * kSize, from.data + at * kSize, kSize);
  };
  if (rows == 1 || from.row_stride >= from.column_stride) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) copy(row, column);
    }
    return;
  }
  // Transposed: read a few columns at a time, each in memory order.
  constexpr int64_t kBand = 8;
  int64_t band = 0;
  for (; band + kBand <= columns; band += kBand) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < kBand; ++i) copy(row, band + i);
    }
  }
  for (; band < columns; ++band) {
    for (int64_t row = 0; row < rows; ++row) copy(row, band);
  }
}

}  // namespace

Strided with_contiguous_rows(const Strided& matrix, int64_t rows, int64_t columns) {
  if (matrix.column_stride == 1 || columns == 1) return matrix;
  thread_local Scratch<char> scratch;
  const int64_t size = size_of(matrix.dtype);
  // An odd number of cache lines, so that the rows do not compete for the same cache sets.
  const int64_t lines = ceil_div(columns * size, kCacheLine) | 1;
  const int64_t stride = columns * size < kCacheLine ? columns : lines * kCacheLine / size;
  char* staged = scratch.reserve(rows * stride * size);
  const auto copy = size == 1 ? gather<1> : size == 2 ? gather<2> : gather<4>;
  copy(matrix, rows, columns, staged, stride);
  return {staged, matrix.dtype, stride, 1};
}

void advise_huge_pages([[maybe_unused]] const Tensor& out) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t bytes = out.bytes();
  if (bytes < 2 * kHugePage) return;
  const uintptr_t begin = (uintptr_t(out.data) + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (uintptr_t(out.data) + bytes) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // a refusal is harmless
#endif
}

}  // namespace lowp
