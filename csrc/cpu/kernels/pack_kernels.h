// Turns blocks of codes or floats into the panels that the tile kernel multiplies.
//
// `Math` says what a word is: one float32 (Float32Math in table.h) or a pair of bfloat16.
#pragma once

#include "cpu/kernels/vectors.h"

namespace lowp {
namespace {

// Each row gives one register of K. Transposing the codes, four to a word, before decoding them
// takes a half or a quarter of the shuffles that transposing the values would. A tier may overload
// this for a decoder.
template <class Math, class Decoder>
LOWP_INLINE void store_transposed(const Decoder& decoder, Words (&codes)[kLanes],
                                  uint32_t* target) {
  transpose(codes);
  constexpr int kVectors = 4 / Math::kDepth;
  LOWP_UNROLL
  for (int quad = 0; quad < kLanes; ++quad) {
    Words values[kVectors];
    Math::decode_transposed(decoder, codes[quad], values);
    LOWP_UNROLL
    for (int i = 0; i < kVectors; ++i) store(target + (quad * kVectors + i) * kLanes, values[i]);
  }
}

template <class Math, class Decoder>
LOWP_INLINE void pack_codes_panel(const Decoder& decoder, const char* rows, int64_t stride,
                                  int64_t count, int64_t k, uint32_t* panel) {
  in_steps<kChunk>(k, [&](int64_t at, int64_t left) LOWP_INLINE_LAMBDA {
    Words codes[kLanes];
    LOWP_UNROLL
    for (int row = 0; row < kLanes; ++row) {
      codes[row] = row < count ? load_bytes(rows + row * stride + at, left) : Words{};
    }
    store_transposed<Math>(decoder, codes, panel + at / Math::kDepth * kLanes);
  });
}

template <class Math, DType kType>
void pack_floats_panel(const char* rows, int64_t stride, int64_t count, int64_t k,
                       uint32_t* panel) {
  for (int64_t at = 0; at < round_up(k, kChunk); at += kLanes * Math::kDepth) {
    const int64_t left = k - at;
    Words words[kLanes];
    LOWP_UNROLL
    for (int row = 0; row < kLanes; ++row) {
      words[row] = row < count ? Math::template load_floats<kType>(
                                     rows + (row * stride + at) * size_of(kType), left)
                               : Words{};
    }
    transpose(words);
    LOWP_UNROLL
    for (int i = 0; i < kLanes; ++i) store(panel + (at / Math::kDepth + i) * kLanes, words[i]);
  }
}

template <class Math, class Decoder>
void pack_along_k(const Block& source, Panels panels) {
  const Block block = source;  // a copy, which the stores cannot alias
  const Decoder decoder(block.dtype);
  in_steps<kLanes>(block.rows, [&](int64_t row, int64_t count) LOWP_INLINE_LAMBDA {
    const char* rows = block.data + row * block.stride * size_of(block.dtype);
    uint32_t* panel = panels.data + row / kLanes * panels.stride;
    if (kIsOther<Decoder> || block.dtype == DType::kCodes) {
      return pack_codes_panel<Math>(decoder, rows, block.stride, count, block.k, panel);
    }
    with_float_type(block.dtype, [&](auto tag) {
      pack_floats_panel<Math, decltype(tag)::kType>(rows, block.stride, count, block.k, panel);
    });
  });
}

// One word along K for each of `count` rows that lie side by side. `depth` values of K remain.
template <class Math, class Decoder>
LOWP_INLINE void decode_across_k(const Decoder& decoder, const char* codes, int64_t stride,
                                 int64_t depth, int64_t count, Words (&values)[4]) {
  Words lines[Math::kDepth];
  LOWP_UNROLL
  for (int i = 0; i < Math::kDepth; ++i) {
    lines[i] = i < depth ? load_bytes(codes + i * stride, count) : Words{};
  }
  Math::decode_interleaved(decoder, lines, values);
}

// Writes panels in fours.
template <class Math, class Decoder>
void pack_across_k(const Block& source, Panels panels) {
  const Block block = source;
  const Decoder decoder(block.dtype);
  in_steps<Math::kDepth>(block.k, [&](int64_t k, int64_t depth) LOWP_INLINE_LAMBDA {
    in_steps<kChunk>(block.rows, [&](int64_t row, int64_t count) LOWP_INLINE_LAMBDA {
      Words values[4];
      decode_across_k<Math>(decoder, block.data + k * block.stride + row, block.stride, depth,
                            count, values);
      uint32_t* target = panels.data + row / kLanes * panels.stride + k / Math::kDepth * kLanes;
      LOWP_UNROLL
      for (int i = 0; i < 4; ++i) store(target + i * panels.stride, values[i]);
    });
  });
  for (int64_t k = round_up(block.k, Math::kDepth); k % kStreamPiece; k += Math::kDepth) {
    for (int64_t panel = 0; panel < ceil_div(block.rows, kLanes); ++panel) {
      store(panels.data + panel * panels.stride + k / Math::kDepth * kLanes, Words{});
    }
  }
}

// Pads the row with zeros to a whole register of codes.
template <class Math, class Decoder>
void pack_row(const char* row, DType dtype, int64_t k, uint32_t* words) {
  constexpr int kVectors = 4 / Math::kDepth;
  const Decoder decoder(dtype);
  in_steps<kChunk>(k, [&](int64_t at, int64_t left) LOWP_INLINE_LAMBDA {
    Words values[kVectors];
    if (kIsOther<Decoder> || dtype == DType::kCodes) {
      Math::decode(decoder, load_bytes(row + at, left), values);
    } else {
      with_float_type(dtype, [&](auto tag) LOWP_INLINE_LAMBDA {
        constexpr DType kType = decltype(tag)::kType;
        for (int i = 0; i < kVectors; ++i) {
          const int64_t skip = i * kLanes * Math::kDepth;
          const char* source = row + (at + skip) * size_of(kType);
          values[i] = Math::template load_floats<kType>(source, left - skip);
        }
      });
    }
    for (int i = 0; i < kVectors; ++i) store(words + at / Math::kDepth + i * kLanes, values[i]);
  });
}

template <class Math>
void to_quad_order(uint32_t* words, int64_t k) {
  constexpr int kVectors = 4 / Math::kDepth;
  for (int64_t at = 0; at < k; at += kChunk, words += kVectors * kLanes) {
    Words natural[kVectors];
    for (int i = 0; i < kVectors; ++i) natural[i] = load<Words>(words + i * kLanes);
    for (int i = 0; i < kVectors; ++i) {
      Words picked = {};
      for (int lane = 0; lane < kLanes; ++lane) {
        const int from = lane * kVectors + i;
        picked[lane] = natural[from / kLanes][from % kLanes];
      }
      store(words + i * kLanes, picked);
    }
  }
}

}  // namespace
}  // namespace lowp
