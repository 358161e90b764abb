// A product for some tens of rows, with the roles of the tile kernel swapped: the rows of `a` fill
// the lanes, and words of `b` are broadcast. So b is never transposed, and its decoding, one chunk
// ahead into a small ring, runs beside the multiplies on otherwise idle ports.
#pragma once

#include "cpu/kernels/vectors.h"

namespace lowp {
namespace {

// `args.a` is kPanels panels, `args.a_stride` words apart.
template <class Math, int kPanels>
void stream(const ThinArgs& source) {
  constexpr int kWidth = kLanes / kPanels, kVectors = 4 / Math::kDepth;
  constexpr int kSteps = kVectors * kLanes;  // words in one chunk of K
  const ThinArgs args = source;
  alignas(kCacheLine) uint32_t ring[2][kWidth][kSteps];

  for (int64_t first = 0; first < args.b.rows; first += kWidth) {
    // Past the last row it is read again, and those sums land in the padding.
    const auto decode = [&](int w, int64_t at, uint32_t* words) LOWP_INLINE_LAMBDA {
      const char* row = args.b.data + lesser(first + w, args.b.rows - 1) * args.b.stride;
      prefetch(row, at + args.read_ahead);
      const int64_t left = args.b.k - at;
      Words values[kVectors];
      Math::decode(left >= kChunk ? load<Words>(row + at) : load_bytes(row + at, left), values);
      LOWP_UNROLL
      for (int i = 0; i < kVectors; ++i) store(words + i * kLanes, values[i]);
    };
    for (int w = 0; w < kWidth; ++w) decode(w, 0, ring[0][w]);

    Floats sums[kPanels][kWidth] = {};
    const uint32_t* a = args.a;
    for (int64_t at = kChunk, turn = 0; at < args.b.k + kChunk; at += kChunk, turn ^= 1) {
      const uint32_t* b = ring[turn][0];
#pragma GCC unroll 1
      for (int next = 0; next < kWidth; ++next) {
        decode(next, at, ring[turn ^ 1][next]);
        LOWP_UNROLL
        for (int step = 0; step < kSteps / kWidth; ++step, a += kLanes, ++b) {
          Words rows[kPanels];
          LOWP_UNROLL
          for (int p = 0; p < kPanels; ++p) rows[p] = load<Words>(a + p * args.a_stride);
          LOWP_UNROLL
          for (int w = 0; w < kWidth; ++w) {
            const Words word = splat(b[w * kSteps]);
            LOWP_UNROLL
            for (int p = 0; p < kPanels; ++p) {
              sums[p][w] = Math::multiply_add(sums[p][w], rows[p], word);
            }
          }
        }
      }
    }

    Words lanes[kLanes];
    LOWP_UNROLL
    for (int i = 0; i < kLanes; ++i) lanes[i] = Words(sums[i / kWidth][i % kWidth]);
    transpose(lanes);
    constexpr int kBytes = kWidth * sizeof(float);
    for (int row = 0; row < kPanels * kLanes; ++row) {
      char* target = reinterpret_cast<char*>(args.sums.data + row * args.sums.stride + first);
      const char* piece =
          reinterpret_cast<const char*>(&lanes[row % kLanes]) + row / kLanes * kBytes;
      const Floats total = Floats(load_bytes(target, kBytes)) + Floats(load_bytes(piece, kBytes));
      store_bytes(target, Words(total), kBytes);
    }
  }
}

}  // namespace
}  // namespace lowp
