// The largest magnitude of each run, and the scale that follows from it.
//
// Magnitudes order like their bits, and NaN comes above Inf, so integer maxima do the work, in
// lanes as wide as the input's elements.
#pragma once

#include "cpu/kernels/bands.h"

namespace lowp {
namespace {

template <DType kType>
LOWP_INLINE Words larger(Words a, Words b) {
  if constexpr (kType == DType::kFloat32) return Words(greater(Ints(a), Ints(b)));
  return Words(greater(Shorts(a), Shorts(b)));
}

template <DType kType>
constexpr uint32_t kMagnitudeBits = kType == DType::kFloat32 ? hif8::kFloatMagnitude : 0x7FFF7FFF;

template <DType kType>
LOWP_INLINE Words load_magnitudes(const char* x, int64_t bytes, int64_t ahead) {
  prefetch_lines<kChunk>(x, ahead);
  return load_bytes(x, bytes) & kMagnitudeBits<kType>;
}

// The largest element of each word, as float32.
template <DType kType>
LOWP_INLINE Ints widened(Words magnitudes) {
  if constexpr (kType == DType::kFloat32) return Ints(magnitudes);
  return Ints(to_float32<kType>(larger<kType>(magnitudes >> 16, magnitudes & 0xFFFF)));
}

LOWP_INLINE void raise_maxima(uint32_t* maxima, Ints found, int64_t count) {
  char* slots = reinterpret_cast<char*>(maxima);
  store_bytes(slots, Words(greater(Ints(load_bytes(slots, 4 * count)), found)), 4 * count);
}

template <DType kType>
void amax_run(const char* x, int64_t size, int64_t ahead, uint32_t* maximum) {
  constexpr int kStep = 2 * kChunk > kCacheLine ? 2 * kChunk : kCacheLine;
  Words even = {}, odd = {};
  in_steps<kStep>(size * size_of(kType), [&](int64_t at, int64_t bytes) LOWP_INLINE_LAMBDA {
    prefetch_lines<kStep>(x + at, ahead);
    LOWP_UNROLL
    for (int i = 0; i < kStep; i += kChunk) {
      Words& largest = i / kChunk % 2 ? odd : even;
      largest = larger<kType>(largest, load_bytes(x + at + i, bytes - i) & kMagnitudeBits<kType>);
    }
  });
  *maximum = greater<uint32_t>(*maximum, max_lane(widened<kType>(larger<kType>(even, odd))));
}

// kLanes runs share one transpose, in place of a reduction each. It reads whole registers.
template <DType kType>
LOWP_INLINE void amax_runs(const char* x, int64_t bytes, int64_t ahead, uint32_t* maxima) {
  static constexpr struct Masks {
    int8_t bytes[2 * kChunk] = {};
    constexpr Masks() {
      for (int i = 0; i < kChunk; ++i) bytes[i] = -1;
    }
  } kMasks;
  Words largest[kLanes] = {};
  for (int64_t at = 0; at < bytes; at += kChunk) {
    const int64_t past_the_run = greater<int64_t>(at + kChunk - bytes, 0);
    const Words keep = load<Words>(kMasks.bytes + past_the_run) & kMagnitudeBits<kType>;
    const char* source = x + at;
    LOWP_UNROLL
    for (int i = 0; i < kLanes; ++i, source += bytes) {
      prefetch_lines<kChunk>(x + at * kLanes, ahead + i * kChunk);  // in the order of memory
      largest[i] = larger<kType>(largest[i], load<Words>(source) & keep);
    }
  }
  transpose(largest);
  LOWP_UNROLL
  for (int i = 1; i < kLanes; ++i) largest[0] = larger<kType>(largest[0], largest[i]);
  raise_maxima(maxima, widened<kType>(largest[0]), kLanes);
}

template <DType kType>
void amax_line(const char* x, const Line& line, int64_t ahead, uint32_t* maxima) {
  constexpr int64_t kSize = size_of(kType);
  const int64_t size = line.size, run = line.run;
  if (run == 1) {
    return in_steps<kLanes>(size, [&](int64_t at, int64_t count) LOWP_INLINE_LAMBDA {
      prefetch_lines<kChunk>(x + at * kSize, ahead);
      const Words bits = Words(to_float32<kType>(load_raw<kType>(x + at * kSize, count)));
      raise_maxima(maxima + at, Ints(bits & hif8::kFloatMagnitude), count);
    });
  }
  int64_t start = line.first_run < run ? line.first_run : 0;
  if (start) amax_run<kType>(x, start, ahead, maxima++);
  const int64_t overhang = -run & (kChunk / kSize - 1);
  if (run < kShortRow && size - start - overhang >= kLanes * run) {
    const int64_t runs = (size - start - overhang) / run;
    for (int64_t next = 0; next < runs; next += kLanes) {
      const int64_t first = lesser(next, runs - kLanes);
      amax_runs<kType>(x + (start + first * run) * kSize, run * kSize, ahead, maxima + first);
    }
    start += runs * run, maxima += runs;
  }
  for (; start < size; start += run) {
    amax_run<kType>(x + start * kSize, lesser(run, size - start), ahead, maxima++);
  }
}

template <DType kType>
void raise_row(char* largest, const char* x, int64_t size, int64_t ahead) {
  in_steps<kChunk>(size * size_of(kType), [&](int64_t at, int64_t bytes) LOWP_INLINE_LAMBDA {
    const Words found = load_magnitudes<kType>(x + at, bytes, ahead);
    store(largest + at, larger<kType>(load<Words>(largest + at), found));
  });
}

// Several rows are first reduced to one.
template <DType kType>
void amax_rows(const Band& band, uint32_t* maxima) {
  constexpr int64_t kSize = size_of(kType);
  const auto [x, stride, ahead] = band.in;
  if (band.rows == 1 || band.line.run >= kLongRun) {
    for (int64_t row = 0; row < band.rows; ++row) {
      amax_line<kType>(x + row * stride, band.line, ahead, maxima);
    }
    return;
  }
  const int64_t joined = rows_to_join(band, kSize, 0);
  alignas(kCacheLine) char largest[kSpan * kSize];
  for_each_span(band.line, kSpan, [&](int64_t start, const Line& span, int64_t index) {
    std::memset(largest, 0, round_up(joined * span.size * kSize, kChunk));
    for (int64_t row = 0; row < band.rows; row += joined) {
      raise_row<kType>(largest, band.in.data + row * band.in.stride + start * kSize,
                       lesser(joined, band.rows - row) * span.size, band.in.ahead);
    }
    for (int64_t left = joined; left > 1; left -= left / 2) {
      const char* second_half = largest + (left - left / 2) * span.size * kSize;
      raise_row<kType>(largest, second_half, left / 2 * span.size, 0);
    }
    amax_line<kType>(largest, span, 0, maxima + index);
  });
}

void amax_band(const Band& band, uint32_t* maxima) {
  with_float_type(band.dtype, [&](auto tag) { amax_rows<decltype(tag)::kType>(band, maxima); });
}

void to_scales(uint32_t* maxima, int64_t count, float target) {
  const float reciprocal = 1.0f / target;
  in_steps<kLanes>(count, [&](int64_t at, int64_t left) LOWP_INLINE_LAMBDA {
    char* slots = reinterpret_cast<char*>(maxima + at);
    const Words largest = load_bytes(slots, 4 * left);
    const Floats scale = greater(Floats(largest) * reciprocal, splat(0x1p-126f));
    // Zero wraps around, to join Inf and NaN.
    store_bytes(slots, Words(largest - 1 < hif8::kFloatInf - 1 ? scale : splat(1.0f)), 4 * left);
  });
}

}  // namespace
}  // namespace lowp
