// Tables of up to 64 bytes, which stay in registers and are looked up 16 at a time by TBL.
#pragma once

#include <arm_neon.h>

#include "cpu/kernels/vectors.h"

namespace lowp {
namespace {

typedef uint8x16_t Bytes;
typedef uint16x8_t HalfWords;

// A look-up gets slower with each register that its table takes, so tables are kept small.
template <int kSize>
struct Table {
  alignas(kChunk) uint8_t entries[kSize] = {};

  constexpr Table() = default;
  template <class Entry>
  constexpr explicit Table(Entry entry) {
    for (int i = 0; i < kSize; ++i) entries[i] = uint8_t(entry(i));
  }
  // An index past the end looks up a 0.
  LOWP_INLINE Bytes operator[](Bytes index) const {
#if defined(__clang__) || __GNUC__ >= 12
    if constexpr (kSize == 32) return vqtbl2q_u8(as<uint8x16x2_t>(), index);
    if constexpr (kSize == 48) return vqtbl3q_u8(as<uint8x16x3_t>(), index);
    if constexpr (kSize == 64) return vqtbl4q_u8(as<uint8x16x4_t>(), index);
#else
    // The intrinsics of older GCCs take a table apart. %S to %V name an operand's registers.
    Bytes found;
#define LOWP_TBL(Registers, last)                          \
  __asm__("tbl %0.16b, {%S1.16b - %" last "1.16b}, %2.16b" \
          : "=w"(found)                                    \
          : "w"(as<Registers>()), "w"(index))
    if constexpr (kSize == 32) LOWP_TBL(uint8x16x2_t, "T");
    if constexpr (kSize == 48) LOWP_TBL(uint8x16x3_t, "U");
    if constexpr (kSize == 64) LOWP_TBL(uint8x16x4_t, "V");
    return found;
#endif
  }

 private:
  // Read in any other way, GCC rebuilds the registers for every look-up.
  template <class Registers>
  LOWP_INLINE Registers as() const {
    return *reinterpret_cast<const Registers*>(entries);
  }
};

LOWP_INLINE Bytes bytes_of(int value) { return vdupq_n_u8(uint8_t(value)); }

// The low or the high half of each lane of two registers.
template <class Vector>
LOWP_INLINE HalfWords low_halves(Vector a, Vector b) {
  return vuzp1q_u16(HalfWords(a), HalfWords(b));
}
template <class Vector>
LOWP_INLINE HalfWords high_halves(Vector a, Vector b) {
  return vuzp2q_u16(HalfWords(a), HalfWords(b));
}
LOWP_INLINE Bytes low_bytes(HalfWords a, HalfWords b) { return vuzp1q_u8(Bytes(a), Bytes(b)); }
LOWP_INLINE Bytes high_bytes(HalfWords a, HalfWords b) { return vuzp2q_u8(Bytes(a), Bytes(b)); }

// To the left, or by a negative count to the right.
LOWP_INLINE Bytes shifted(Bytes bytes, Bytes counts) { return vshlq_u8(bytes, int8x16_t(counts)); }

}  // namespace
}  // namespace lowp
