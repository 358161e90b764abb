#include "cpu/memory.h"

#include "cpu/tiers.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace lowp {

Strided with_contiguous_rows(const Strided& matrix, int64_t rows, int64_t columns) {
  if (matrix.column_stride == 1 || columns == 1) return matrix;
  thread_local Scratch<char> scratch;
  const int64_t size = size_of(matrix.dtype);
  // An odd number of cache lines, so that the rows do not compete for the same cache sets.
  const int64_t lines = ceil_div(columns * size, kCacheLine) | 1;
  const int64_t stride = columns * size < kCacheLine ? columns : lines * kCacheLine / size;
  char* staged = scratch.reserve(rows * stride * size + kCacheLine);
  current_kernels().codec.gather(matrix, rows, columns, staged, stride);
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
