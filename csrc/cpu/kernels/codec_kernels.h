// Encodes and decodes a band, a register of codes at a time.
#pragma once

#include "cpu/kernels/adamw_kernel.h"
#include "cpu/kernels/amax_kernel.h"
#include "cpu/kernels/gather_kernel.h"
#include "cpu/kernels/other_encode.h"

namespace lowp {
namespace {

template <class Codec, DType kType, bool kHybrid, class Scales>
void encode_part(const Band& band, Scales scales, bool saturate) {
  constexpr int64_t kSize = size_of(kType);
  struct Divided {
    Words sources[4];
    Ints quotients[4];
  };
  const auto divide = [&](const char* x, int64_t column, int64_t count) LOWP_INLINE_LAMBDA {
    Divided chunk;
    LOWP_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int64_t at = i * kLanes, left = count - at;
      const Floats values = Codec::template load_floats<kType>(x + at * kSize, left);
      chunk.sources[i] = load_raw<kType>(x + at * kSize, left);
      // A reciprocal would be faster, and would change about one code in a thousand.
      chunk.quotients[i] = Ints(values / scales.at(column + at, left));
    }
    return chunk;
  };
  write_bytes<kSize>(band, divide, [&](Divided chunk) LOWP_INLINE_LAMBDA {
    if (!kHybrid) return encode_chunk(chunk.quotients, saturate);
    return Codec::template encode_hybrid<kType>(chunk.quotients, chunk.sources, saturate);
  });
}

template <class Codec, DType kType, class Scales>
void encode_part_stochastic(const Band band, Scales scales, Noise noise, bool saturate) {
  constexpr int64_t kSize = size_of(kType);
  for (int64_t row = 0; row < band.rows; ++row) {
    const char* x = band.in.data + row * band.in.stride;
    char* codes = band.out.data + row * band.out.stride;
    const int32_t* bits = noise.bits + (codes - noise.codes);
    in_steps<kChunk>(band.line.size, [&](int64_t start, int64_t count) LOWP_INLINE_LAMBDA {
      prefetch_lines<kChunk * kSize>(x + start * kSize, band.in.ahead);
      Ints quotients[4];
      LOWP_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int64_t at = start + i * kLanes, left = count - i * kLanes;
        const Floats values = Codec::template load_floats<kType>(x + at * kSize, left);
        const Words added = load_bytes(reinterpret_cast<const char*>(bits + at), 4 * left);
        quotients[i] = round_stochastic(Ints(values / scales.at(at, left)), Ints(added));
      }
      store_bytes(codes + start, encode_chunk(quotients, saturate), count);
    });
  }
}

template <class Codec, DType kType, class Scales>
void decode_part(const Band& band, Scales scales) {
  constexpr int64_t kSize = size_of(kType);
  typename Codec::LineReader reader(band.line.size);
  const auto chunk = [&](const char* codes, int64_t column, int64_t count,
                         char* out) LOWP_INLINE_LAMBDA {
    Words values[4];
    reader.read(codes, column, count, values);
    Floats scaled[4];
    LOWP_UNROLL
    for (int i = 0; i < 4; ++i) {
      scaled[i] = Floats(values[i]) * scales.at(column + i * kLanes, count - i * kLanes);
    }
    Codec::template store_chunk<kType>(out, scaled, count);
  };
  write_floats<kSize>(band, chunk);
}

// What a tier may replace with something faster.
struct PlainCodec {
  // Is given the chunks of each line in their order.
  struct LineReader {
    LOWP_INLINE explicit LineReader(int64_t /*size*/) {}
    LOWP_INLINE void read(const char* codes, int64_t /*column*/, int64_t count,
                          Words (&values)[4]) {
      decode_chunk(load_bytes(codes, count), values);
    }
  };

  template <DType kType>
  static LOWP_INLINE void store_chunk(char* out, const Floats (&values)[4], int64_t count) {
    LOWP_UNROLL
    for (int i = 0; i < 4; ++i) {
      store_floats<kType>(out + i * kLanes * size_of(kType), values[i], count - i * kLanes);
    }
  }

  template <DType kType>
  static LOWP_INLINE Floats load_floats(const char* x, int64_t count) {
    return to_float32<kType>(load_raw<kType>(x, count));
  }

  template <DType kType>
  static LOWP_INLINE Words encode_hybrid(Ints (&quotients)[4], const Words (&sources)[4],
                                         bool saturate) {
    LOWP_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Ints threshold = kType == DType::kFloat32
                                 ? hif8::threshold_of_float32(quotients[i])
                                 : hif8::threshold_of_float16(Ints(sources[i]));
      quotients[i] = hif8::round_hybrid(quotients[i], threshold);
    }
    return encode_chunk(quotients, saturate);
  }

  using FiniteMomentEncoder = MomentEncoder;

  // Shortcuts through elements that share a scale. Each says whether it took them.
  static bool encode(const Band&, float, EncodeMode) { return false; }
  template <DType>
  static bool decode(const Band&, float) {
    return false;
  }
};

template <class Codec>
void encode_band(const Band& band, const float* scales, EncodeMode mode) {
  with_float_type(band.dtype, [&](auto tag) {
    for_each_part<size_of(decltype(tag)::kType), 1>(band, scales, [&](const Band& part, auto own) {
      constexpr DType kType = decltype(tag)::kType;
      if (own.only_scale() && Codec::encode(part, *own.only_scale(), mode)) return;
      if (mode.hybrid) return encode_part<Codec, kType, true>(part, own, mode.saturate);
      encode_part<Codec, kType, false>(part, own, mode.saturate);
    });
  });
}

template <class Codec>
void encode_band_stochastic(const Band& band, const float* scales, Noise noise, bool saturate) {
  with_float_type(band.dtype, [&](auto tag) {
    for_each_part<size_of(decltype(tag)::kType), 1>(band, scales, [&](const Band& part, auto own) {
      encode_part_stochastic<Codec, decltype(tag)::kType>(part, own, noise, saturate);
    });
  });
}

template <class Codec>
void decode_band(const Band& band, const float* scales) {
  with_float_type(band.dtype, [&](auto tag) {
    for_each_part<1, size_of(decltype(tag)::kType)>(band, scales, [&](const Band& part, auto own) {
      constexpr DType kType = decltype(tag)::kType;
      if (own.only_scale() && Codec::template decode<kType>(part, *own.only_scale())) return;
      decode_part<Codec, kType>(part, own);
    });
  });
}

void copy_band(const Band& band) {
  const auto read = [](const char* in, int64_t, int64_t count)
                        LOWP_INLINE_LAMBDA { return load_bytes(in, count); };
  write_bytes<1>(band, read, [](Words bytes) LOWP_INLINE_LAMBDA { return bytes; });
}

template <class Codec>
constexpr CodecKernels make_codec() {
  return {amax_band,
          to_scales,
          encode_band<Codec>,
          encode_other_band,
          decode_band<Codec>,
          gather,
          copy_band,
          fill_noise,
          encode_band_stochastic<Codec>,
          adamw_block<typename Codec::FiniteMomentEncoder>};
}

}  // namespace
}  // namespace lowp
