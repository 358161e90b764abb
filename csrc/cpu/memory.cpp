#include "cpu/memory.h"

#include <algorithm>

#include "cpu/tiers.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace lowp {

int64_t staging_stride(int64_t columns, DType dtype) {
  const int64_t per_line = kCacheLine / size_of(dtype);
  return columns < kShortRow ? columns : (ceil_div(columns, per_line) | 1) * per_line;
}

Strided stage(const Strided& matrix, int64_t rows, int64_t columns, int64_t stride,
              Scratch<char>& scratch) {
  char* staged = scratch.reserve(rows * stride * size_of(matrix.dtype) + kCacheLine);
  current_kernels().codec.gather(matrix, rows, columns, staged, stride);
  return {staged, matrix.dtype, stride, 1};
}

Strided with_contiguous_rows(const Strided& matrix, int64_t rows, int64_t columns) {
  if (matrix.column_stride == 1 || columns == 1) return matrix;
  thread_local Scratch<char> scratch;
  return stage(matrix, rows, columns, staging_stride(columns, matrix.dtype), scratch);
}

void copy_out(const Strided& matrix, int64_t rows, int64_t columns, char* to, int64_t stride,
              bool uncached) {
  constexpr int64_t kStripBytes = 8192, kRowsAhead = 32;
  thread_local Scratch<char> scratch;
  const int64_t size = size_of(matrix.dtype), bytes = columns * size;
  const int64_t strip = round_up(ceil_div(kStripBytes, bytes), kCacheLine / size);
  for (int64_t row = 0; row < rows; row += strip) {
    const int64_t height = std::min(strip, rows - row);
    Strided part = matrix;
    part.data += row * part.row_stride * size;
    if (part.column_stride != 1) part = stage(part, height, columns, columns, scratch);
    const bool one_line = stride == columns && part.row_stride == columns;
    const int64_t length = one_line ? height * bytes : bytes;
    const int64_t ahead = one_line ? kStripBytes : kRowsAhead * stride * size;
    current_kernels().codec.copy({{part.data, part.row_stride * size, 0},
                                  {to + row * stride * size, stride * size, ahead},
                                  one_line ? 1 : height,
                                  {length, length, length},
                                  DType::kCodes,
                                  uncached});
  }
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
