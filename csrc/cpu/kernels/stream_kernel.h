// A product for some tens of rows, with the roles of the tile kernel swapped: the rows of `a` fill
// the lanes, and words of `b` are broadcast. So b is never transposed, and its decoding, one chunk
// ahead into a small ring, runs beside the multiplies on otherwise idle ports.
#pragma once

#include "cpu/kernels/vectors.h"

namespace lowp {
namespace {

// Rewrites a lone panel so that two registers hold two words of each row: its first half of the
// rows, then its second. One load of two words of b then feeds two multiplies, as it does with two
// panels. With a load for each multiply, the load ports would set the pace.
inline void fold_panel(uint32_t* panel, int64_t words) {
  for (int64_t at = 0; at < words; at += 2, panel += 2 * kLanes) {
    uint32_t apart[2][kLanes];
    std::memcpy(apart, panel, sizeof apart);
    for (int row = 0; row < kLanes; ++row) {
      for (int i = 0; i < 2; ++i) panel[2 * row + i] = apart[i][row];
    }
  }
}

// `args.a` is two panels, `args.a_stride` words apart, or one folded panel.
template <class Math, int kPanels>
void stream(const ThinArgs& source) {
  typedef uint64_t Pairs __attribute__((vector_size(kChunk)));
  constexpr int kWidth = kLanes / 2, kVectors = 4 / Math::kDepth;
  constexpr int kWords = kVectors * kLanes;  // in one chunk of K
  constexpr int kStep = 2 / kPanels;         // words of each row that one step takes
  const ThinArgs args = source;
  const int64_t second = kPanels == 2 ? args.a_stride : kLanes;
  alignas(kCacheLine) uint32_t ring[2][kWidth][kWords];

  for (int64_t first = 0; first < args.b.rows; first += kWidth) {
    // Past the last row it is read again, and those sums land in the padding.
    const char* rows[kWidth];
    for (int w = 0; w < kWidth; ++w) {
      rows[w] = args.b.data + lesser(first + w, args.b.rows - 1) * args.b.stride;
    }
    RowPrefetcher ahead = {rows[0], args.read_ahead, args.b.stride, args.b.k};
    const auto decode = [&](int w, int64_t at, uint32_t* words) LOWP_INLINE_LAMBDA {
      ahead.advance<kChunk>();
      const int64_t left = args.b.k - at;
      const char* codes = rows[w] + at;
      Words values[kVectors];
      Math::decode(left >= kChunk ? load<Words>(codes) : load_bytes(codes, left), values);
      LOWP_UNROLL
      for (int i = 0; i < kVectors; ++i) store(words + i * kLanes, values[i]);
    };
    for (int w = 0; w < kWidth; ++w) decode(w, 0, ring[0][w]);

    Floats sums[2][kWidth] = {};
    const uint32_t* a = args.a;
    for (int64_t at = kChunk, turn = 0; at < args.b.k + kChunk; at += kChunk, turn ^= 1) {
      const uint32_t* b = ring[turn][0];
#pragma GCC unroll 1
      for (int next = 0; next < kWidth; ++next) {
        decode(next, at, ring[turn ^ 1][next]);
        LOWP_UNROLL
        for (int word = 0; word < kWords / kWidth; word += kStep, a += kStep * kLanes, b += kStep) {
          const Words low = load<Words>(a), high = load<Words>(a + second);
          LOWP_UNROLL
          for (int w = 0; w < kWidth; ++w) {
            const uint32_t* from = b + w * kWords;
            const Words column = kStep == 1 ? splat(*from) : Words(Pairs{} + load<uint64_t>(from));
            sums[0][w] = Math::multiply_add(sums[0][w], low, column);
            sums[1][w] = Math::multiply_add(sums[1][w], high, column);
          }
        }
      }
    }

    Words lanes[kLanes];
    LOWP_UNROLL
    for (int w = 0; w < kWidth; ++w) {
      lanes[w] = Words(kPanels == 2 ? sums[0][w] : add_pairs(sums[0][w], sums[1][w]));
      lanes[kWidth + w] = Words(sums[1][w]);
    }
    transpose(lanes);
    for (int row = 0; row < kPanels * kLanes; ++row) {
      float* target = args.sums.data + row * args.sums.stride + first;
      const float* piece = reinterpret_cast<float*>(&lanes[row % kLanes]) + row / kLanes * kWidth;
      for (int w = 0; w < kWidth; ++w) target[w] += piece[w];
    }
  }
}

}  // namespace
}  // namespace lowp
