// AVX-512 without VBMI or BF16: the AVX2 tier's methods, on twice as many registers of twice the
// width.
#define LOWP_LANES 16
#include "cpu/kernels/avx512_vectors.h"
#include "cpu/kernels/shuffle_decode.h"
#include "cpu/kernels/shuffle_encode.h"
#include "cpu/kernels/table.h"

namespace lowp {
namespace {

// Fetches the 16 bits around each byte, and then the byte from those.
Words shuffle_bytes(Words bytes, Words order) {
  const auto fetch = [&](HalfWords at) LOWP_INLINE_LAMBDA {
    return HalfWords(_mm512_permutexvar_epi16(__m512i(at >> 1), __m512i(bytes))) >> (at % 2 << 3);
  };
  return Words((fetch(HalfWords(order)) & 0xFF) | fetch(HalfWords(order) >> 8) << 8);
}

Bytes where_negative(Bytes condition, Bytes then, Bytes otherwise) {
  return condition < 0 ? then : otherwise;
}

Bytes with_sign(Bytes magnitudes, Bytes of) {
  return magnitudes == 0 ? magnitudes : magnitudes | (of & -128);
}

bool any_special(Bytes codes) {
  const auto are = [](Bytes bytes, uint8_t code) LOWP_INLINE_LAMBDA {
    return _mm512_cmpeq_epi8_mask(__m512i(bytes), _mm512_set1_epi8(code));
  };
  return !_kortestz_mask64_u8(are(codes, hif8::kNan), are(codes & 0x7F, hif8::kInf));
}

}  // namespace

constexpr Kernels kAvx512BwKernels = make_kernels<Float32Math<8, 3>>(kCodecByShuffles);

}  // namespace lowp
