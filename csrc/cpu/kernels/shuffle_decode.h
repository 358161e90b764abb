// Codes to float32, a register at a time.
#pragma once

#include "cpu/kernels/other_formats.h"
#include "cpu/kernels/shuffle_halves.h"

namespace lowp {
namespace {

void decode_chunk(Words codes, Words (&values)[4]) {
  Halves halves;
  HalfDecoder().decode</*kAlwaysMend=*/true>(codes, halves);
  LOWP_UNROLL
  for (int i = 0; i < 4; ++i) values[i] = Words(halves[i]);
}

void decode_quads(Words codes, Words (&values)[4]) { decode_chunk(in_quad_order(codes), values); }

// Decodes a step ahead, as the whole chain is too long for the processor to overlap.
class ShuffleLineReader {
 public:
  LOWP_INLINE explicit ShuffleLineReader(int64_t size) : size_(size) {}

  LOWP_INLINE void read(const char* codes, int64_t column, int64_t count, Words (&values)[4]) {
    if (column == 0) decoder_.decode</*kAlwaysMend=*/true>(load_bytes(codes, count), next_);
    LOWP_UNROLL
    for (int i = 0; i < 4; ++i) values[i] = Words(next_[i]);
    if (const int64_t left = size_ - column - kChunk; count == kChunk && left > 0) {
      decoder_.decode</*kAlwaysMend=*/true>(load_bytes(codes + kChunk, left), next_);
    }
  }

 private:
  int64_t size_;
  HalfDecoder decoder_;
  Halves next_ = {};
};

// Moves byte i of each word to where decode_float8 takes values[i] from.
constexpr Table kFromQuads([](int at) { return at % 8 / 2 * 4 + at / 8 * 2 + at % 2; });
constexpr Table kFromRuns([](int at) { return (at / 8 * 2 + at % 2) * 4 + at % 8 / 2; });

// A float8's bfloat16 pattern has a high byte that follows from bits 6 to 3, and a low byte that
// follows from bits 3 to 0. Only the ends of the range break that rule. Adding kTurn to a code's
// low seven bits brings both ends below 16, where one look-up for each byte mends them.
struct Float8Tables {
  static constexpr int kTurn = 4;
  Table high, low, mend_high, mend_low;

  static constexpr int plain_high(DType dtype, int code) {
    return magnitude_bits(dtype, code & 0x78) >> 24;
  }
  static constexpr int plain_low(DType dtype, int code) {
    return magnitude_bits(dtype, 16 | (code & 15)) >> 16;
  }
  constexpr explicit Float8Tables(DType dtype)
      : high([=](int family) { return plain_high(dtype, family << 3); }),
        low([=](int at) { return plain_low(dtype, at - kTurn); }),
        mend_high([=](int at) {
          return plain_high(dtype, at - kTurn) ^ magnitude_bits(dtype, (at - kTurn) & 0x7F) >> 24;
        }),
        mend_low([=](int at) {
          return plain_low(dtype, at - kTurn) ^ magnitude_bits(dtype, (at - kTurn) & 0x7F) >> 16;
        }) {}
};
constexpr Float8Tables kE4m3Tables(DType::kE4m3), kE5m2Tables(DType::kE5m2);

class OtherDecoder {
 public:
  LOWP_INLINE explicit OtherDecoder(DType dtype)
      : is_int8_(dtype == DType::kInt8),
        tables_(dtype == DType::kE4m3 ? kE4m3Tables : kE5m2Tables) {}

  LOWP_INLINE void chunk(Words codes, Words (&values)[4]) const {
    const Words runs = transpose_words<4>(codes);
    if (is_int8_) return decode_int8_quads(transpose_bytes(runs), values);
    decode_float8(Bytes(LOWP_MM(shuffle_epi8)(Register(runs), kFromRuns.vector())), values);
  }
  LOWP_INLINE void quads(Words codes, Words (&values)[4]) const {
    if (is_int8_) return decode_int8_quads(codes, values);
    decode_float8(Bytes(LOWP_MM(shuffle_epi8)(Register(codes), kFromQuads.vector())), values);
  }

 private:
  LOWP_INLINE void decode_float8(Bytes codes, Words (&values)[4]) const {
    const Bytes turned = Bytes(UnsignedBytes(codes) + Float8Tables::kTurn) & 0x7F;
    const Bytes end = Bytes(UnsignedBytes(turned) + 0x70);  // from 16 on, it looks up a 0
    const Bytes family = Bytes(Shorts(codes) >> 3) & 15;
    const Bytes high = tables_.high[family] ^ tables_.mend_high[end] ^ (codes & -128);
    const Bytes low = tables_.low[turned] ^ tables_.mend_low[end];
    LOWP_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Words patterns = Words(interleave(half, low, high));
      values[2 * half] = patterns << 16;
      values[2 * half + 1] = patterns & 0xFFFF0000;
    }
  }

  bool is_int8_;
  const Float8Tables& tables_;
};

}  // namespace
}  // namespace lowp
