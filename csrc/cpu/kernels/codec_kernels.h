// amax, encode and decode over one contiguous line, a register of codes at a time.
#pragma once

#include "cpu/kernels/gather_kernel.h"

namespace lowp {
namespace {

constexpr int64_t kReadAhead = 8192;  // bytes

template <DType kType>
LOWP_INLINE void read_ahead(const char* chunk) {
  constexpr int64_t kBytes = kChunk * size_of(kType);
  LOWP_UNROLL
  for (int64_t line = 0; line < kBytes; line += kCacheLine) prefetch(chunk, kReadAhead + line);
}

// Writing past the cache saves reading the old contents of each line.
LOWP_INLINE void store_codes(char* target, Words codes, int64_t count, bool uncached) {
  if (uncached && count == kChunk && uintptr_t(target) % kChunk == 0) {
    return store_uncached(target, codes);
  }
  read_ahead<DType::kCodes>(target);
  store_bytes(target, codes, count);
}

// Magnitudes order like their bits, and NaN comes above Inf, so integer maxima do the work.
template <DType kType>
LOWP_INLINE uint32_t amax_run(const char* x, int64_t size) {
  if constexpr (kType == DType::kFloat32) {
    Ints largest = {};
    in_steps<kChunk>(4 * size, [&](int64_t at, int64_t bytes) LOWP_INLINE_LAMBDA {
      prefetch(x, at + kReadAhead);
      largest = greater(largest, Ints(load_bytes(x + at, bytes) & hif8::kFloatMagnitude));
    });
    return max_lane(largest);
  } else {
    Shorts largest = {};
    in_steps<kChunk>(2 * size, [&](int64_t at, int64_t bytes) LOWP_INLINE_LAMBDA {
      prefetch(x, at + kReadAhead);
      largest = greater(largest, Shorts(load_bytes(x + at, bytes)) & 0x7FFF);
    });
    const uint32_t half = max_lane(greater(Ints(largest) >> 16, Ints(largest) & 0xFFFF));
    return Words(to_float32<kType>(splat(half)))[0];
  }
}

template <DType kType>
void amax_each(const char* x, int64_t size, uint32_t* maxima) {
  in_steps<kLanes>(size, [&](int64_t at, int64_t count) LOWP_INLINE_LAMBDA {
    const char* source = x + at * size_of(kType);
    char* slot = reinterpret_cast<char*>(maxima + at);
    prefetch(source, kReadAhead);
    const Words bits = Words(to_float32<kType>(load_raw<kType>(source, count)));
    const Ints so_far = Ints(load_bytes(slot, 4 * count));
    store_bytes(slot, Words(greater(so_far, Ints(bits & hif8::kFloatMagnitude))), 4 * count);
  });
}

void amax_line(const char* x, DType dtype, const Line& line, uint32_t* maxima) {
  with_float_type(dtype, [&](auto tag) {
    constexpr DType kType = decltype(tag)::kType;
    if (line.run == 1) return amax_each<kType>(x, line.size, maxima);
    for_each_run(line, [&](int64_t start, int64_t count, int64_t index) LOWP_INLINE_LAMBDA {
      maxima[index] = greater(maxima[index], amax_run<kType>(x + start * size_of(kType), count));
    });
  });
}

struct OneScale {
  float scale;
  LOWP_INLINE Floats at(int64_t, int64_t) const { return splat(scale); }
};

struct ScalePerElement {
  const float* scales;
  LOWP_INLINE Floats at(int64_t start, int64_t count) const {
    return Floats(load_bytes(reinterpret_cast<const char*>(scales + start), 4 * count));
  }
};

// Calls body(start, count, scales). Short runs would leave registers partly empty, so their scales
// are first spread out to one for each element.
template <class Body>
LOWP_INLINE void for_each_span(const Line& line, const float* scales, Body body) {
  constexpr int64_t kShortRun = 4 * kChunk, kSpan = 1024;
  if (line.run == 1) return body(0, line.size, ScalePerElement{scales});
  if (line.run >= kShortRun || line.run % kChunk == 0) {
    return for_each_run(line, [&](int64_t start, int64_t count, int64_t index) LOWP_INLINE_LAMBDA {
      body(start, count, OneScale{scales[index]});
    });
  }
  alignas(kCacheLine) float spread[kSpan + kShortRun + kLanes];
  int64_t filled = 0;
  for_each_run(line, [&](int64_t start, int64_t count, int64_t index) LOWP_INLINE_LAMBDA {
    for (int64_t i = 0; i < count; i += kLanes) store(spread + filled + i, splat(scales[index]));
    filled += count;
    if (filled < kSpan && start + count < line.size) return;
    body(start + count - filled, filled, ScalePerElement{spread});
    filled = 0;
  });
}

template <DType kType, bool kHybrid, class Scales>
void encode_span(const char* x, int64_t size, Scales scales, EncodeMode mode, char* codes) {
  in_steps<kChunk>(size, [&](int64_t start, int64_t count) LOWP_INLINE_LAMBDA {
    read_ahead<kType>(x + start * size_of(kType));
    Ints quotients[4];
    LOWP_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int64_t at = start + i * kLanes, left = count - i * kLanes;
      const Words raw = load_raw<kType>(x + at * size_of(kType), left);
      // A reciprocal would be faster, and would change about one code in a thousand.
      quotients[i] = Ints(to_float32<kType>(raw) / scales.at(at, left));
      if constexpr (kHybrid) {
        const Ints threshold = kType == DType::kFloat32 ? hif8::threshold_of_float32(quotients[i])
                                                        : hif8::threshold_of_float16(Ints(raw));
        quotients[i] = hif8::round_hybrid(quotients[i], threshold);
      }
    }
    store_codes(codes + start, encode_chunk(quotients, mode.saturate), count, mode.uncached);
  });
}

void encode_line(const char* x, DType dtype, const Line& line, const float* scales, EncodeMode mode,
                 char* codes) {
  with_float_type(dtype, [&](auto tag) {
    for_each_span(line, scales, [&](int64_t start, int64_t count, auto span_scales) {
      constexpr DType kType = decltype(tag)::kType;
      const char* source = x + start * size_of(kType);
      if (mode.hybrid) {
        encode_span<kType, true>(source, count, span_scales, mode, codes + start);
      } else {
        encode_span<kType, false>(source, count, span_scales, mode, codes + start);
      }
    });
  });
}

template <DType kType, class Scales>
void decode_span(const char* codes, int64_t size, Scales scales, char* out) {
  in_steps<kChunk>(size, [&](int64_t start, int64_t count) LOWP_INLINE_LAMBDA {
    read_ahead<DType::kCodes>(codes + start);
    read_ahead<kType>(out + start * size_of(kType));
    Words values[4];
    decode_chunk(load_bytes(codes + start, count), values);
    LOWP_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int64_t at = start + i * kLanes, left = count - i * kLanes;
      store_floats<kType>(out + at * size_of(kType), Floats(values[i]) * scales.at(at, left), left);
    }
  });
}

void decode_line(const char* codes, const Line& line, const float* scales, DType dtype, char* out) {
  with_float_type(dtype, [&](auto tag) {
    for_each_span(line, scales, [&](int64_t start, int64_t count, auto span_scales) {
      constexpr DType kType = decltype(tag)::kType;
      decode_span<kType>(codes + start, count, span_scales, out + start * size_of(kType));
    });
  });
}

constexpr CodecKernels kCodec = {amax_line, encode_line, decode_line, gather};

}  // namespace
}  // namespace lowp
