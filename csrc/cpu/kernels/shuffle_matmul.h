// The matmul's other loops over HiF8 codes on the shuffle tiers. They decode well ahead of using
// the values, as the whole chain is too long for the processor to overlap.
#pragma once

#include "cpu/kernels/axpy_kernel.h"
#include "cpu/kernels/shuffle_halves.h"

namespace lowp {
namespace {

template <class Math, int kRows, int kBand>
LOWP_INLINE void axpy_column(const Hif8Decoder&, const ThinArgs& args, int64_t band, int64_t height,
                             int64_t column, int64_t count, RowPrefetcher& ahead) {
  const HalfDecoder decoder;
  Halves lines[kBand];
  for (int64_t k = 0; k < height; ++k) {
    ahead.advance<kChunk>();
    const Words codes = load_bytes(args.b.data + (band + k) * args.b.stride + column, count);
    decoder.decode</*kAlwaysMend=*/true>(codes, lines[k]);
  }
  constexpr int kVectors = 4 * kRows <= kLanes ? 4 : 2;  // the sums may take half of the registers
  LOWP_UNROLL
  for (int first = 0; first < 4; first += kVectors) {
    const auto sum_at = [&](int i) LOWP_INLINE_LAMBDA {
      return args.sums.data + i / kVectors * args.sums.stride + column +
             (first + i % kVectors) * kLanes;
    };
    Floats sums[kRows * kVectors];
    LOWP_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) sums[i] = load<Floats>(sum_at(i));
    for (int64_t k = 0; k < height; ++k) {
      LOWP_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        const Floats a = Floats(splat(args.a[i / kVectors * args.a_stride + band + k]));
        sums[i] = add_product(sums[i], a, lines[k][first + i % kVectors]);
      }
    }
    LOWP_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) store(sum_at(i), sums[i]);
  }
}

template <class Math>
LOWP_INLINE void store_transposed(const Hif8Decoder&, Words (&codes)[kLanes], uint32_t* target) {
  // These rounds transpose the bytes within each 128 bits.
  LOWP_UNROLL
  for (int round = 0; 1 << round < kLanes; ++round) {
    Words mixed[kLanes];
    LOWP_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      mixed[i] = Words(interleave(i % 2, Bytes(codes[i / 2]), Bytes(codes[(i + kLanes) / 2])));
    }
    LOWP_UNROLL
    for (int i = 0; i < kLanes; ++i) codes[i] = mixed[i];
  }
  const HalfDecoder decoder;
  Halves columns[kLanes];
  LOWP_UNROLL
  for (int i = 0; i < kLanes; ++i) decoder.decode</*kAlwaysMend=*/true>(codes[i], columns[i]);
  constexpr int kSideBySide = 16 / kLanes;  // values of K in 128 bits
  for (int i = 0; i < kLanes; ++i) {
    LOWP_UNROLL
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int k = quarter / kSideBySide * 16 + i * kSideBySide + quarter % kSideBySide;
      store(target + k * kLanes, columns[i][quarter]);
    }
  }
}

}  // namespace
}  // namespace lowp
