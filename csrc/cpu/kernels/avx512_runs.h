// Shortcuts for long runs under one scale, which pay for a small table made from that scale.
#pragma once

#include "cpu/kernels/avx512_decode.h"
#include "cpu/kernels/avx512_encode.h"
#include "cpu/kernels/codec_kernels.h"

namespace lowp {
namespace {

constexpr int64_t kLongRun = 1024;

constexpr Table<64> kEvenBytes([](int at) { return 2 * at; });
constexpr Table<64> kOddBytes([](int at) { return 2 * at + 1; });
constexpr Table<128> kHybridSteps[2] = {steps_table(1), steps_table(3)};  // by the last bit of x

// bfloat16 has 128 mantissas, so 128 true divisions give every quotient's mantissa, and exponents
// subtract. The scale must be positive and far enough from the ends that subnormals encode to zero.
template <bool kHybrid>
void encode_bfloat16_run(const char* x, int64_t size, uint32_t scale, EncodeMode mode,
                         char* codes) {
  const uint32_t one = hif8::power_of_two(0), scale_mantissa = one | (scale & hif8::kFloatMantissa);
  // Four bits of mantissa, under a bit that is set if the quotient reaches 1.
  const Table<128> quotients([=](int mantissa) {
    const uint32_t numerator = one | mantissa << 16;
    const float quotient = load<float>(&numerator) / load<float>(&scale_mantissa);
    return (load<uint32_t>(&quotient) >> 19) & 31;
  });
  const int scale_exponent = scale >> 23;
  const __m512i largest_finite = bytes_of(lesser(scale_exponent + 128, 255));

  in_steps<kChunk>(size, [&](int64_t at, int64_t count) LOWP_INLINE_LAMBDA {
    read_ahead<DType::kBFloat16>(x + 2 * at);
    const __m512i first = __m512i(load_bytes(x + 2 * at, 2 * count));
    const __m512i second = __m512i(load_bytes(x + 2 * at + kChunk, 2 * count - kChunk));
    const __m512i low = _mm512_permutex2var_epi8(first, kEvenBytes.vector(), second);
    const __m512i high = _mm512_permutex2var_epi8(first, kOddBytes.vector(), second);
    const __m512i quotient = quotients[low], exponent = exponent_of(high, low);
    const __m512i raised = _mm512_adds_epu8(exponent, _mm512_srli_epi16(quotient, 4) & bytes_of(1));
    const __m512i binade = binade_of(raised, scale_exponent + 1 + kLowestExponent);

    const __m512i index = kKind[binade] | (quotient & bytes_of(15));
    const __m512i steps =
        kHybrid ? _mm512_mask_blend_epi8(_mm512_test_epi8_mask(low, bytes_of(1)),
                                         kHybridSteps[0][index], kHybridSteps[1][index])
                : kNearestSteps[index];
    const __mmask64 special = _mm512_cmpeq_epi8_mask(exponent, bytes_of(0xFF));
    const __mmask64 finite = _mm512_mask_cmple_epu8_mask(~special, raised, largest_finite);
    const __mmask64 nan = _mm512_mask_test_epi8_mask(special, low, bytes_of(0x7F));
    const Words encoded = codes_of(high, binade, steps, finite, nan, mode.saturate);
    store_codes(codes + at, encoded, count, mode.uncached);
  });
}

void encode_line_by_table(const char* x, DType dtype, const Line& line, const float* scales,
                          EncodeMode mode, char* codes) {
  if (dtype != DType::kBFloat16 || line.run < kLongRun) {
    return encode_line(x, dtype, line, scales, mode, codes);
  }
  for_each_run(line, [&](int64_t start, int64_t size, int64_t index) {
    const uint32_t scale = load<uint32_t>(scales + index);
    if (scale < hif8::power_of_two(-100) || scale > hif8::power_of_two(100)) {
      return encode_line(x + 2 * start, dtype, {size, size, size}, scales + index, mode,
                         codes + start);
    }
    const auto encode = mode.hybrid ? encode_bfloat16_run<true> : encode_bfloat16_run<false>;
    encode(x + 2 * start, size, scale, mode, codes + start);
  });
}

// For a 16-bit result, the 128 magnitudes are scaled and rounded just once.
void decode_line_by_table(const char* codes, const Line& line, const float* scales, DType dtype,
                          char* out) {
  if (dtype == DType::kFloat32 || line.run < kLongRun)
    return decode_line(codes, line, scales, dtype, out);
  static constexpr Table<128> kMagnitudes([](int code) { return code; });
  for_each_run(line, [&](int64_t start, int64_t size, int64_t index) {
    uint8_t values[2 * 128];
    decode_line(reinterpret_cast<const char*>(kMagnitudes.entries), {128, 128, 128}, scales + index,
                dtype, reinterpret_cast<char*>(values));
    const Table<128> low([&](int code) { return values[2 * code]; });
    const Table<128> high([&](int code) { return values[2 * code + 1]; });
    const char* source = codes + start;
    char* target = out + 2 * start;
    in_steps<kChunk>(size, [&](int64_t at, int64_t count) LOWP_INLINE_LAMBDA {
      read_ahead<DType::kCodes>(source + at);
      read_ahead<DType::kBFloat16>(target + 2 * at);
      Words pairs[2];
      decode_pairs(arrange(load_bytes(source + at, count), kPairOrder), pairs, high, low);
      store_bytes(target + 2 * at, pairs[0], 2 * count);
      store_bytes(target + 2 * at + kChunk, pairs[1], 2 * count - kChunk);
    });
  });
}

constexpr CodecKernels kCodecByTables = {amax_line, encode_line_by_table, decode_line_by_table,
                                         gather};

}  // namespace
}  // namespace lowp
