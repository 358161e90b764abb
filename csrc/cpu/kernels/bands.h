// Walks a band in pieces that fill registers and cache lines.
#pragma once

#include "cpu/kernels/vectors.h"

namespace lowp {
namespace {

constexpr int64_t kLongRun = 1024;  // from here on, a run's ragged ends cost little
constexpr int64_t kSpan = 4096;     // elements that a buffer on the stack covers

constexpr bool kHasUncached = kLanes > 4;  // the 128-bit tiers store as usual

// Calls body(start, that part of the line, index of its first run) for each `span` elements.
template <class Body>
LOWP_INLINE void for_each_span(const Line& line, int64_t span, Body body) {
  for (int64_t start = 0; start < line.size; start += span) {
    const int64_t size = lesser(span, line.size - start), at = start + line.run - line.first_run;
    body(start, Line{size, lesser(size, line.run - at % line.run), line.run}, at / line.run);
  }
}

// How many rows to take as one. The sizes are those of an element; 0 means no output.
LOWP_INLINE int64_t rows_to_join(const Band& band, int64_t in_size, int64_t out_size) {
  const int64_t size = band.line.size;
  if (size >= kShortRow || band.in.stride != size * in_size) return 1;
  if (out_size && band.out.stride != size * out_size) return 1;
  const int64_t fit = kSpan / size;
  return lesser(band.rows, fit < kCacheLine ? fit : fit - fit % kCacheLine);
}

// Runs of 2^shift elements, which no register straddles.
struct ScalePerRun {
  static constexpr int kWholeRow = 62;
  const float* scales;
  int shift = kWholeRow;
  LOWP_INLINE Floats at(int64_t start, int64_t count) const {
    return splat(scales[count > 0 ? start >> shift : 0]);
  }
  const float* only_scale() const { return shift == kWholeRow ? scales : nullptr; }
};

struct ScalePerElement {
  const float* scales;
  LOWP_INLINE Floats at(int64_t start, int64_t count) const {
    return Floats(load_bytes(reinterpret_cast<const char*>(scales + start), 4 * count));
  }
  const float* only_scale() const { return nullptr; }
};

// One scale for each element of `line`. It writes up to two registers past the end.
void spread_scales(const Line& line, const float* scales, float* spread) {
  const int64_t size = line.size, run = line.run;
  const auto fill = [&](int64_t start, int64_t end) LOWP_INLINE_LAMBDA {
    const Floats scale = splat(*scales++);
    store(spread + start, scale);
    for (int64_t at = (start | (kLanes - 1)) + 1; at < end; at += kLanes) store(spread + at, scale);
  };
  int64_t start = line.first_run;
  fill(0, start);
  if (run <= kLanes) {
    _Pragma("GCC unroll 4") for (; start < size; start += run)
        store(spread + start, splat(*scales++));
  }
  for (; start < size; start += run) fill(start, lesser(start + run, size));
}

// Calls body(part of the band, its scales). Short runs would leave registers partly empty, so their
// scales are first spread out to one for each element, and short rows are joined.
template <int64_t kInSize, int64_t kOutSize, class Body>
LOWP_INLINE void for_each_part(const Band& band, const float* scales, Body body) {
  const Line& line = band.line;
  const int64_t joined = rows_to_join(band, kInSize, kOutSize);
  const auto part = [&](int64_t start, int64_t rows, int64_t size) LOWP_INLINE_LAMBDA {
    return Band{{band.in.data + start * kInSize, band.in.stride * joined, band.in.ahead},
                {band.out.data + start * kOutSize, band.out.stride * joined, band.out.ahead},
                rows,
                {size, size, size},
                band.dtype,
                band.uncached};
  };
  if (joined == 1 && line.run == 1) {
    return body(part(0, band.rows, line.size), ScalePerElement{scales});
  }
  if (joined == 1 && (line.run >= kLongRun || line.first_run == line.size)) {
    return for_each_run(line, [&](int64_t start, int64_t size, int64_t index) {
      body(part(start, band.rows, size), ScalePerRun{scales + index});
    });
  }
  // Registers start where the output's cache lines do.
  const bool regular =
      (line.first_run == line.run && (line.run & (line.run - 1)) == 0) &&
      (line.run | uintptr_t(band.out.data) | (band.rows > 1 ? band.out.stride : 0)) % kLanes == 0;
  if (joined == 1 && regular) {
    return body(part(0, band.rows, line.size), ScalePerRun{scales, __builtin_ctzll(line.run)});
  }
  alignas(kCacheLine) float spread[kSpan + 2 * kLanes];
  // Nothing is prefetched while scales are spread, so a single row does it in short turns.
  const int64_t turn = band.rows == 1 ? kSpan / 2 : kSpan;
  for_each_span(line, turn, [&](int64_t start, const Line& span, int64_t index) {
    spread_scales(span, scales + index, spread);
    const int64_t size = joined * span.size, left = band.rows % joined;
    for (int64_t filled = span.size; filled < size; filled *= 2) {
      std::memcpy(spread + filled, spread, lesser(filled, size - filled) * sizeof(float));
    }
    body(part(start, band.rows / joined, size), ScalePerElement{spread});
    if (left) {
      body(part((band.rows - left) * line.size, 1, left * line.size), ScalePerElement{spread});
    }
  });
}

// Like `prefetch`, but into the first cache, which streams about 5% faster.
template <int64_t kBytes>
LOWP_INLINE void prefetch_lines(const char* base, int64_t offset) {
  LOWP_UNROLL
  for (int64_t line = 0; line < kBytes; line += kCacheLine) prefetch<true>(base, offset + line);
}

// Calls body(codes, column, count, out) for each kChunk elements.
template <int64_t kOutSize, class Body>
LOWP_INLINE void write_floats(const Band band, Body body) {
  for (int64_t row = 0; row < band.rows; ++row) {
    const char* in = band.in.data + row * band.in.stride;
    char* out = band.out.data + row * band.out.stride;
    in_steps<kChunk>(band.line.size, [&](int64_t at, int64_t count) LOWP_INLINE_LAMBDA {
      prefetch_lines<kChunk>(in + at, band.in.ahead);
      prefetch_lines<kChunk * kOutSize>(out + at * kOutSize, band.out.ahead);
      body(in + at, at, count, out + at * kOutSize);
    });
  }
}

// Stores finish(begin(in, column, count)) for each kChunk elements. `begin` runs a step ahead, as
// the whole chain is too long for the processor to overlap. Whole cache lines may go past the
// cache, which saves reading their old contents.
template <int64_t kInSize, class Begin, class Finish>
LOWP_INLINE void write_bytes(const Band band, Begin begin, Finish finish) {
  const int64_t size = band.line.size;
  const bool uncached = kHasUncached && band.uncached && size >= 2 * kCacheLine;
  for (int64_t row = 0; row < band.rows; ++row) {
    const char* in = band.in.data + row * band.in.stride;
    char* out = band.out.data + row * band.out.stride;
    const int64_t head = uncached ? -uintptr_t(out) % kCacheLine : 0;
    const int64_t end = head + ((size - head) & -int64_t(uncached ? kCacheLine : kChunk));
    const auto read = [&](int64_t at, int64_t count) LOWP_INLINE_LAMBDA {
      prefetch_lines<kChunk * kInSize>(in + at * kInSize, band.in.ahead);
      return begin(in + at * kInSize, at, count);
    };
    const auto write = [&](int64_t at, Words bytes, int64_t count, bool past_cache)
                           LOWP_INLINE_LAMBDA {
                             if (past_cache) return store_uncached(out + at, bytes);
                             prefetch_lines<kChunk>(out + at, band.out.ahead);
                             store_bytes(out + at, bytes, count);
                           };
    if (end < size) prefetch(out, size - 1);
    for (int64_t at = 0; at < size;) {
      if (at != head || at == end) {
        const int64_t count = lesser<int64_t>(kChunk, (at < head ? head : size) - at);
        write(at, finish(read(at, count)), count, false);
        at += count;
        continue;
      }
      auto pending = read(at, kChunk);
      for (; at + kChunk < end; at += kChunk) {
        const auto next = read(at + kChunk, kChunk);
        write(at, finish(pending), kChunk, uncached);
        pending = next;
      }
      write(at, finish(pending), kChunk, uncached);
      at = end;
    }
  }
}

}  // namespace
}  // namespace lowp
