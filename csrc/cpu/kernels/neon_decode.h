// Codes to float32, 16 at a time.
#pragma once

#include "cpu/kernels/neon_tables.h"
#include "cpu/kernels/other_formats.h"

namespace lowp {
namespace {

// The bfloat16 patterns of an 8-bit float, in two levels. A family is the eight codes that share
// their top five bits. Many families differ only by a constant in the high byte, so they share a
// window of eight slots, and all the windows fit one look-up. Zero, Inf and NaN need no patch.
class Patterns {
 public:
  template <class Decode>
  constexpr explicit Patterns(Decode decode) {
    // HiF8 needs every slot, so its windows must overlap where they can. In this order they do.
    constexpr int kFirst[] = {0, 1, 16, 8};
    for (int family : kFirst) place(family, decode);
    for (int family = 0; family < 32; ++family) place(family, decode);
  }

  // values[i] takes codes 4i to 4i + 3.
  LOWP_INLINE void chunk(Words codes, Words (&values)[4]) const {
    const auto [low, high] = bytes(Bytes(codes));
    const HalfWords pairs[2] = {HalfWords(vzip1q_u8(low, high)), HalfWords(vzip2q_u8(low, high))};
    LOWP_UNROLL
    for (int i = 0; i < 2; ++i) {
      values[2 * i] = Words(vzip1q_u16(HalfWords{}, pairs[i]));
      values[2 * i + 1] = Words(vzip2q_u16(HalfWords{}, pairs[i]));
    }
  }

  // values[i] takes byte i of each word.
  LOWP_INLINE void quads(Words codes, Words (&values)[4]) const {
    const auto [low, high] = bytes(Bytes(codes));
    const HalfWords pairs[2] = {HalfWords(vtrn1q_u8(low, high)), HalfWords(vtrn2q_u8(low, high))};
    LOWP_UNROLL
    for (int i = 0; i < 2; ++i) {
      values[i] = Words(vtrn1q_u16(HalfWords{}, pairs[i]));
      values[i + 2] = Words(vtrn2q_u16(HalfWords{}, pairs[i]));
    }
  }

 private:
  struct Halves {
    Bytes low, high;
  };

  LOWP_INLINE Halves bytes(Bytes codes) const {
    const Bytes family = codes >> 3, slot = codes + to_slot_[family];
    return {low_[slot], high_[slot] + added_to_high_[family]};
  }

  // Takes the first window that agrees with the slots in use. Slot -1 lies outside the tables, so
  // it holds zeros for free. A format that does not fit fails to compile.
  template <class Decode>
  constexpr void place(int family, Decode decode) {
    uint32_t bits[8] = {};
    for (int i = 0; i < 8; ++i) bits[i] = decode(8 * family + i);
    for (int start = -1;; ++start) {
      const auto in_use = [&](int i) { return start + i < used_; };
      const auto read = [&](const Table<64>& table, int i) {
        return start + i < 0 ? 0 : table.entries[start + i];
      };
      const int added = (bits[0] >> 24) - read(high_, 0);
      bool agrees = true;
      for (int i = 0; i < 8 && in_use(i); ++i) {
        agrees &= uint8_t(read(high_, i) + added) << 8 == int(bits[i] >> 16) - read(low_, i);
      }
      if (!agrees) continue;
      for (; used_ < start + 8; ++used_) {
        low_.entries[used_] = uint8_t(bits[used_ - start] >> 16);
        high_.entries[used_] = uint8_t((bits[used_ - start] >> 24) - added);
      }
      to_slot_.entries[family] = uint8_t(start - 8 * family);
      added_to_high_.entries[family] = uint8_t(added);
      return;
    }
  }

  Table<32> to_slot_, added_to_high_;  // by family
  Table<64> low_, high_;               // by slot
  int used_ = 0;
};

constexpr Patterns kHif8Patterns(hif8::decode);

void decode_chunk(Words codes, Words (&values)[4]) { kHif8Patterns.chunk(codes, values); }

void decode_quads(Words codes, Words (&values)[4]) { kHif8Patterns.quads(codes, values); }

constexpr Patterns patterns_of(DType dtype) {
  return Patterns(
      [=](uint32_t code) { return code >> 7 << 31 | magnitude_bits(dtype, code & 0x7F); });
}
constexpr Patterns kE4m3Patterns = patterns_of(DType::kE4m3);
constexpr Patterns kE5m2Patterns = patterns_of(DType::kE5m2);

class OtherDecoder {
 public:
  LOWP_INLINE explicit OtherDecoder(DType dtype)
      : is_int8_(dtype == DType::kInt8),
        patterns_(dtype == DType::kE4m3 ? kE4m3Patterns : kE5m2Patterns) {}

  LOWP_INLINE void chunk(Words codes, Words (&values)[4]) const {
    if (!is_int8_) return patterns_.chunk(codes, values);
    const int8x16_t bytes = int8x16_t(codes);
    const int16x8_t halves[2] = {vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes)};
    LOWP_UNROLL
    for (int i = 0; i < 2; ++i) {
      values[2 * i] = Words(vcvtq_f32_s32(vmovl_s16(vget_low_s16(halves[i]))));
      values[2 * i + 1] = Words(vcvtq_f32_s32(vmovl_high_s16(halves[i])));
    }
  }
  LOWP_INLINE void quads(Words codes, Words (&values)[4]) const {
    is_int8_ ? decode_int8_quads(codes, values) : patterns_.quads(codes, values);
  }

 private:
  bool is_int8_;
  Patterns patterns_;  // a copy, which can stay in registers across stores
};

}  // namespace
}  // namespace lowp
