// Tables of 16 bytes, looked up 32 at a time by a shuffle. Gathers are slow on most of these
// processors.
#pragma once

#include <immintrin.h>

#include "cpu/kernels/vectors.h"

namespace lowp {
namespace {

typedef int8_t Bytes __attribute__((vector_size(kChunk)));

struct Table {
  int8_t entries[kChunk] = {};  // 16 entries, once for each 128-bit half

  template <class Entry>
  constexpr explicit Table(Entry entry) {
    for (int i = 0; i < kChunk; ++i) entries[i] = int8_t(entry(i % 16));
  }
  LOWP_INLINE __m256i vector() const { return load<__m256i>(entries); }
  LOWP_INLINE Bytes operator[](Bytes index) const {
    return Bytes(_mm256_shuffle_epi8(vector(), __m256i(index)));
  }
};

LOWP_INLINE Bytes magnitude_of(Bytes value) { return Bytes(_mm256_abs_epi8(__m256i(value))); }

}  // namespace
}  // namespace lowp
