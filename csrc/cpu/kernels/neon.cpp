// AArch64 with Advanced SIMD, and no extension of it.
#include <arm_neon.h>

#define LOWP_LANES 4
#include "cpu/kernels/neon_cast.h"
#include "cpu/kernels/neon_decode.h"
#include "cpu/kernels/neon_encode.h"
#include "cpu/kernels/table.h"

namespace lowp {
namespace {

Words load_bytes(const char* source, int64_t bytes) { return load_prefix<Words>(source, bytes); }

void store_bytes(char* target, Words value, int64_t bytes) { store_prefix(target, value, bytes); }

void store_uncached(char* target, Words value) { store(target, value); }

Words load_halves(const char* source, int64_t count) {
  return vmovl_u16(load_prefix<uint16x4_t>(source, 2 * count));
}

void store_halves(char* target, Words value, int64_t count) {
  store_prefix(target, vmovn_u32(value), 2 * count);
}

Floats from_float16(Words halves) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(halves))); }

Words to_float16(Floats values) { return vmovl_u16(vreinterpret_u16_f16(vcvt_f16_f32(values))); }

void transpose(Words (&rows)[kLanes]) {
  const uint64x2_t pairs[kLanes] = {
      uint64x2_t(vtrn1q_u32(rows[0], rows[1])), uint64x2_t(vtrn2q_u32(rows[0], rows[1])),
      uint64x2_t(vtrn1q_u32(rows[2], rows[3])), uint64x2_t(vtrn2q_u32(rows[2], rows[3]))};
  LOWP_UNROLL
  for (int i = 0; i < 2; ++i) {
    rows[i] = Words(vtrn1q_u64(pairs[i], pairs[i + 2]));
    rows[i + 2] = Words(vtrn2q_u64(pairs[i], pairs[i + 2]));
  }
}

Words shuffle_bytes(Words bytes, Words order) {
  return Words(vqtbl1q_u8(Bytes(bytes), Bytes(order)));
}

Floats add_pairs(Floats low, Floats high) { return vpaddq_f32(low, high); }

Floats add_product(Floats sum, Floats a, Floats b) { return vfmaq_f32(sum, a, b); }

Floats square_root(Floats values) { return vsqrtq_f32(values); }

Floats permute(Floats values, Ints lanes) {
  return Floats(shuffle_bytes(Words(values), Words(lanes) * 0x04040404 + 0x03020100));
}

int32_t max_lane(Ints values) { return vmaxvq_s32(values); }

// A tile takes 31 registers: 24 of sums, six of b, and one whose lanes are the four rows of a.
using NeonMath = Float32Math<4, 6>;

template <>
LOWP_INLINE Words broadcast_row<NeonMath>(const uint32_t* a, int row, uint32_t) {
  Floats rows = load<Floats>(a);
  __asm__("" : "+w"(rows));  // or each lane is loaded by itself, into a register of its own
  return Words(vdupq_n_f32(rows[row]));
}

constexpr CodecKernels neon_codec() {
  CodecKernels codec = make_codec<NeonCodec>();
  codec.encode_other = cast_band;
  return codec;
}

}  // namespace

constexpr Kernels kNeonKernels = make_kernels<NeonMath>(neon_codec());

}  // namespace lowp
