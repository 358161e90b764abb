// Tables of 16 bytes, looked up by a shuffle, for the x86 tiers that have no byte permute. Gathers
// are slow on most of those processors. The code that uses them serves 256 and 512 bits alike.
#pragma once

#include <immintrin.h>

#include "cpu/kernels/vectors.h"

namespace lowp {
namespace {

typedef int8_t Bytes __attribute__((vector_size(kChunk)));
typedef uint8_t UnsignedBytes __attribute__((vector_size(kChunk)));

#if LOWP_LANES == 8
typedef __m256i Register;
#define LOWP_MM(instruction) _mm256_##instruction
#else
typedef __m512i Register;
#define LOWP_MM(instruction) _mm512_##instruction
#endif

// These differ between the widths, so each tier's file defines them.
LOWP_INLINE Bytes where_negative(Bytes condition, Bytes then, Bytes otherwise);
LOWP_INLINE Bytes with_sign(Bytes magnitudes, Bytes of);  // zero has no sign
LOWP_INLINE bool any_negative(Bytes bytes);
// `widen` gives quarter i of the float16 values that `interleave` made of bytes in this order.
LOWP_INLINE Words in_widening_order(Words bytes);
LOWP_INLINE Floats widen(const Register (&halves)[2], int i);

struct Table {
  int8_t entries[kChunk] = {};  // 16 entries, once for each 128 bits

  template <class Entry>
  constexpr explicit Table(Entry entry) {
    for (int i = 0; i < kChunk; ++i) entries[i] = int8_t(entry(i % 16));
  }
  LOWP_INLINE Register vector() const { return load<Register>(entries); }
  LOWP_INLINE Bytes operator[](Bytes index) const {
    return Bytes(LOWP_MM(shuffle_epi8)(vector(), Register(index)));
  }
};

// Keeps a value in a register. GCC would load it again for each use, or, if it is a constant,
// rebuild it in three instructions.
template <class Vector>
LOWP_INLINE Vector kept(Vector value) {
  asm("" : "+v"(value));
  return value;
}

LOWP_INLINE Bytes plus(Bytes a, Bytes b) { return Bytes(UnsignedBytes(a) + UnsignedBytes(b)); }

LOWP_INLINE Bytes magnitude_of(Bytes value) { return Bytes(LOWP_MM(abs_epi8)(Register(value))); }

// 16-bit values, from the first or the second half of each 128 bits of their bytes.
LOWP_INLINE Register interleave(int half, Bytes low, Bytes high) {
  return half ? LOWP_MM(unpackhi_epi8)(Register(low), Register(high))
              : LOWP_MM(unpacklo_epi8)(Register(low), Register(high));
}

// Takes each 16 bytes for a matrix of four rows, and transposes that.
LOWP_INLINE Words transpose_bytes(Words bytes) {
  static constexpr Table kOrder([](int at) { return at % 4 * 4 + at / 4; });
  return Words(LOWP_MM(shuffle_epi8)(Register(bytes), kOrder.vector()));
}

// Takes a register's words for a matrix of kRows rows, and transposes that.
template <int kRows>
LOWP_INLINE Words transpose_words(Words words) {
  Ints from = {};
  LOWP_UNROLL
  for (int i = 0; i < kLanes; ++i) from[i] = i % kRows * (kLanes / kRows) + i / kRows;
  return Words(permute(Floats(words), from));
}

}  // namespace
}  // namespace lowp
