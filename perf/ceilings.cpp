// Loops that do nothing but read memory, or nothing but multiply. Built with -march=native.
#include <cstdint>
#include <cstring>

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

namespace {

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
typedef float Floats __attribute__((vector_size(kBytes)));
typedef uint64_t Words __attribute__((vector_size(kBytes)));

#if defined(__AVX512BF16__)
constexpr int kFlops = kBytes, kSums = 24;
Floats multiply_add(Floats sum, Floats x) {
  return _mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(x));
}
#else
constexpr int kFlops = kBytes / 2, kSums = 12;
Floats multiply_add(Floats sum, Floats x) { return sum * x + x; }
#endif

}  // namespace

// Reads `streams` equal parts side by side, since one stream does not fill the memory's queues.
extern "C" uint64_t read_all(const char* data, int64_t bytes, int64_t streams) {
  constexpr int kStep = 256;
  const int64_t part = bytes / streams;
  Words seen = {};
  for (int64_t at = 0; at + kStep <= part; at += kStep) {
    for (int64_t stream = 0; stream < streams; ++stream) {
#pragma GCC unroll 16
      for (int offset = 0; offset < kStep; offset += kBytes) {
        Words words;
        std::memcpy(&words, data + stream * part + at + offset, kBytes);
        seen |= words;
      }
    }
  }
  uint64_t bits = 0;
  for (int lane = 0; lane < kBytes / 8; ++lane) bits |= seen[lane];
  return bits;
}

// Returns the number of operations done. The sums go to `out` so that none is optimized away.
extern "C" int64_t multiply(int64_t rounds, float value, char* out) {
  const Floats x = Floats{} + value;
  Floats sums[kSums];
  for (int i = 0; i < kSums; ++i) sums[i] = x + float(i);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) sums[i] = multiply_add(sums[i], x);
  }
  Floats total = {};
  for (int i = 0; i < kSums; ++i) total += sums[i];
  std::memcpy(out, &total, kBytes);
  return rounds * kSums * kFlops;
}
