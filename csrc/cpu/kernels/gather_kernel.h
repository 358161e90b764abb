// Copies a matrix of any strides into contiguous rows. Sizes and strides here are in bytes.
#pragma once

#include "cpu/kernels/bands.h"

namespace lowp {
namespace {

// Byte i of the result is byte order[i] of `bytes`. The portable tier has no such instruction,
// and takes only rows that are in order already.
#ifdef LOWP_PORTABLE
constexpr bool kHasShuffle = false;
LOWP_INLINE Words shuffle_bytes(Words bytes, Words) { return bytes; }
#else
constexpr bool kHasShuffle = true;
LOWP_INLINE Words shuffle_bytes(Words bytes, Words order);
#endif

// Where elements lie close together, one load and one shuffle pick several.
template <int kSize>
void gather_rows(const char* from, int64_t row_stride, int64_t step, int64_t rows, int64_t columns,
                 char* to, int64_t to_stride) {
  constexpr int64_t kAhead = 16384;
  const int64_t span = (columns - 1) * step + kSize;
  const int64_t ahead = rows == 1 ? kAhead : ceil_div(kAhead, span + kCacheLine) * row_stride;
  const int64_t per_load = step ? (kChunk - kSize) / step + 1 : kChunk / kSize;
  uint8_t order[kChunk];
  for (int i = 0; i < kChunk; ++i) order[i] = uint8_t(i / kSize * step + i % kSize) % kChunk;

  for (int64_t row = 0; row < rows; ++row, from += row_stride, to += to_stride) {
    const auto pick = [&](int64_t column, int64_t bytes) LOWP_INLINE_LAMBDA {
      prefetch_lines<kChunk>(from + column * step, ahead);
      const Words picked = load_bytes(from + column * step, bytes);
      store(to + column * kSize, shuffle_bytes(picked, load<Words>(order)));
    };
    int64_t column = 0;
    if (kHasShuffle ? per_load > 2 : step == kSize) {
      // Only the last row has nothing behind it that is sure to be readable.
      const int64_t readable = span + (rows - 1 - row) * row_stride;
      for (; column < columns && column * step + kChunk <= readable; column += per_load) {
        pick(column, kChunk);
      }
      for (; column < columns; column += per_load) pick(column, span - column * step);
    }
    _Pragma("GCC unroll 4") for (; column < columns; ++column) {
      std::memcpy(to + column * kSize, from + column * step, kSize);
    }
  }
}

// Transposes the 2 x 2 matrices of `kBits`-bit elements that lie across `a` and `b`.
template <int kBits>
LOWP_INLINE void swap_corners(Words& a, Words& b) {
  constexpr uint32_t kLow = kBits == 8 ? 0x00FF00FF : 0x0000FFFF;
  const Words first = (a & kLow) | (b << kBits & ~kLow);
  b = (a >> kBits & kLow) | (b & ~kLow);
  a = first;
}

// A square of up to one register each way. Narrow elements are first transposed within words.
template <int kSize>
LOWP_INLINE void transpose_square(const char* from, int64_t step, int64_t rows, int64_t columns,
                                  char* to, int64_t to_stride) {
  constexpr int kPerWord = 4 / kSize;
  Words words[kPerWord][kLanes];
  LOWP_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    Words lines[kPerWord];
    LOWP_UNROLL
    for (int i = 0; i < kPerWord; ++i) {
      const int64_t column = lane * kPerWord + i;
      lines[i] = column < columns ? load_bytes(from + column * step, rows * kSize) : Words{};
    }
    if constexpr (kSize == 1) {
      swap_corners<8>(lines[0], lines[1]), swap_corners<8>(lines[2], lines[3]);
      swap_corners<16>(lines[0], lines[2]), swap_corners<16>(lines[1], lines[3]);
    }
    if constexpr (kSize == 2) swap_corners<16>(lines[0], lines[1]);
    LOWP_UNROLL
    for (int i = 0; i < kPerWord; ++i) words[i][lane] = lines[i];
  }
  for (int i = 0; i < kPerWord; ++i) {
    transpose(words[i]);
    LOWP_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t row = lane * kPerWord + i;
      if (row < rows) store_bytes(to + row * to_stride, words[i][lane], columns * kSize);
    }
  }
}

template <int kSize>
void gather_as(const char* from, int64_t row_stride, int64_t step, int64_t rows, int64_t columns,
               char* to, int64_t to_stride) {
  constexpr int64_t kSide = kChunk / kSize, kStrip = 8 * kSide;
  if (rows < 4 || row_stride >= step || step <= kChunk / 8) {
    return gather_rows<kSize>(from, row_stride, step, rows, columns, to, to_stride);
  }
  alignas(kCacheLine) char closed_up[(kSide * kStrip + kSide) * kSize];
  for (int64_t column = 0; column < columns; column += kSide) {
    const int64_t width = lesser(kSide, columns - column);
    for (int64_t top = 0; top < rows; top += kStrip) {
      const int64_t height = lesser(kStrip, rows - top);
      const char* strip = from + column * step + top * row_stride;
      int64_t strip_step = step;
      if (row_stride != kSize) {
        strip_step = kStrip * kSize;
        gather_rows<kSize>(strip, step, row_stride, width, height, closed_up, strip_step);
        strip = closed_up;
      }
      for (int64_t row = 0; row < height; row += kSide) {
        const char* source = strip + row * kSize;
        char* target = to + (top + row) * to_stride + column * kSize;
        if (width == kSide && row + kSide <= height) {
          transpose_square<kSize>(source, strip_step, kSide, kSide, target, to_stride);
        } else {
          transpose_square<kSize>(source, strip_step, height - row, width, target, to_stride);
        }
      }
    }
  }
}

void gather(const Strided& from, int64_t rows, int64_t columns, char* to, int64_t to_stride) {
  const int64_t size = size_of(from.dtype);
  const auto copy = size == 1 ? gather_as<1> : size == 2 ? gather_as<2> : gather_as<4>;
  copy(from.data, from.row_stride * size, from.column_stride * size, rows, columns, to,
       to_stride * size);
}

}  // namespace
}  // namespace lowp
