// AVX-512 without VBMI or BF16: the AVX2 tier's methods, on twice as many registers of twice the
// width.
#define LOWP_LANES 16
#include "cpu/kernels/avx512_vectors.h"
#include "cpu/kernels/shuffle_decode.h"
#include "cpu/kernels/shuffle_dot.h"
#include "cpu/kernels/shuffle_encode.h"
#include "cpu/kernels/shuffle_matmul.h"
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

bool any_negative(Bytes bytes) { return _mm512_movepi8_mask(__m512i(bytes)); }

Words in_widening_order(Words bytes) {
  return Words(_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), __m512i(bytes)));
}

Floats widen(const Register (&halves)[2], int i) {
  return _mm512_cvtph_ps(reinterpret_cast<const __m256i*>(halves)[i]);
}

}  // namespace

constexpr Kernels kAvx512BwKernels = make_kernels<Float32Math<8, 3>>(make_codec<ShuffleCodec>());

}  // namespace lowp
