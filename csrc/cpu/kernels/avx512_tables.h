// Tables of bytes, looked up 64 at a time by a byte permute.
#pragma once

#include <immintrin.h>

#include "cpu/kernels/vectors.h"

namespace lowp {
namespace {

template <int kSize>
struct Table {
  alignas(kCacheLine) uint8_t entries[kSize] = {};

  template <class Entry>
  constexpr explicit Table(Entry entry) {
    for (int i = 0; i < kSize; ++i) entries[i] = uint8_t(entry(i));
  }
  LOWP_INLINE __m512i vector(int index = 0) const { return load<__m512i>(entries + 64 * index); }
  // Ignores the index's bits from kSize upwards.
  LOWP_INLINE __m512i operator[](__m512i index) const {
    if constexpr (kSize == 64) {
      return _mm512_permutexvar_epi8(index, vector());
    } else {
      return _mm512_permutex2var_epi8(vector(0), index, vector(1));
    }
  }
};

LOWP_INLINE __m512i bytes_of(int value) { return _mm512_set1_epi8(char(value)); }

}  // namespace
}  // namespace lowp
