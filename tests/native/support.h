// Matrices in any layout, scalar arithmetic on every type, and the loop over the tiers.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <optional>
#include <random>

#include "common/hifloat8.h"
#include "common/tensor.h"
#include "cpu/tiers.h"

namespace lowp {

constexpr DType kFloatTypes[] = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};
constexpr DType kOtherFormats[] = {DType::kInt8, DType::kE4m3, DType::kE5m2};

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline uint32_t random_bits() {
  static std::mt19937 generator(1);
  return generator();
}

// A float with a sign, an exponent field and `width` bits of mantissa.
struct SmallFloat {
  int size, width, bias;
  uint32_t largest;  // as bits. All that follow are NaN, but for an Inf in first place.
  bool has_inf = true;

  float value_of(uint32_t bits) const {
    const uint32_t magnitude = bits % (1u << (size - 1));
    const int field = magnitude >> width, mantissa = magnitude % (1 << width);
    float value =
        std::ldexp(mantissa + (field ? 1 << width : 0), std::max(field, 1) - bias - width);
    if (magnitude > largest) value = has_inf && magnitude == largest + 1 ? INFINITY : NAN;
    return magnitude == bits ? value : -value;
  }

  // Ties go to even. Only the 8-bit types saturate.
  uint32_t bits_of(float value) const {
    const uint32_t sign = std::signbit(value) << (size - 1);
    if (std::isnan(value)) return (1u << (size - 1)) - 1;
    const int exponent = std::clamp(std::ilogb(value), 1 - bias, bias + 1);
    const double steps = std::nearbyint(std::ldexp(double(std::abs(value)), width - exponent));
    const double magnitude = steps + ((exponent + bias - 1) << width);
    return sign | uint32_t(std::min<double>(magnitude, largest + (size > 8)));
  }
};

inline SmallFloat small_float(DType dtype) {
  if (dtype == DType::kBFloat16) return {16, 7, 127, 0x7F7F};
  if (dtype == DType::kFloat16) return {16, 10, 15, 0x7BFF};
  return dtype == DType::kE4m3 ? SmallFloat{8, 3, 7, 0x7E, false} : SmallFloat{8, 2, 15, 0x7B};
}

inline float value_of(DType dtype, uint32_t bits) {
  if (dtype == DType::kFloat32) return bit_cast<float>(bits);
  static std::vector<float> tables[int(DType::kE5m2) + 1];
  std::vector<float>& table = tables[int(dtype)];
  for (uint32_t next = table.size(); next <= bits; ++next) {
    table.push_back(dtype == DType::kCodes  ? bit_cast<float>(hif8::decode(next))
                    : dtype == DType::kInt8 ? int8_t(next)
                                            : small_float(dtype).value_of(next));
  }
  return table[bits];
}

inline uint32_t bits_of(DType dtype, float value) {
  if (dtype == DType::kFloat32) return bit_cast<uint32_t>(value);
  if (dtype == DType::kCodes) return hif8::encode(bit_cast<uint32_t>(value), true);
  if (dtype != DType::kInt8) return small_float(dtype).bits_of(value);
  return std::isnan(value) ? 0 : uint8_t(int(std::nearbyint(std::clamp(value, -128.0f, 127.0f))));
}

enum class Layout { kRows, kColumns, kEveryThird, kEveryThirdOfColumns };
constexpr Layout kLayouts[] = {Layout::kRows, Layout::kColumns, Layout::kEveryThird,
                               Layout::kEveryThirdOfColumns};

// Its last element lies just before a page that cannot be touched.
class Matrix : public Tensor {
 public:
  int64_t rows, columns;

  Matrix(DType type, int64_t height, int64_t width, Layout layout = Layout::kRows)
      : Tensor{nullptr, type, {height, width}, {}}, rows(height), columns(width) {
    const int64_t step = layout >= Layout::kEveryThird ? 3 : 1;
    const bool by_rows = layout == Layout::kRows || layout == Layout::kEveryThird;
    strides = by_rows ? Sizes{step * columns, step} : Sizes{step, step * rows};
    constexpr int64_t kPage = 65536;
    const int64_t used = offset(rows - 1, columns - 1) + size_of(dtype),
                  size = round_up(used, kPage);
    void* start = mmap(nullptr, size + kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start, size, PROT_READ | PROT_WRITE);
    memory_.reset(start, [=](void* own) { munmap(own, size + kPage); });
    data = static_cast<char*>(start) + size - used;
  }

  uint32_t bits(int64_t row, int64_t column) const {
    uint64_t found = 0;
    std::memcpy(&found, data + offset(row, column), size_of(dtype));
    return found;
  }
  float value(int64_t row, int64_t column) const { return value_of(dtype, bits(row, column)); }
  // The entry of a scale that covers this element of `of`.
  float covering(const Matrix& of, int64_t row, int64_t column) const {
    return value(row / (of.rows / rows), column / (of.columns / columns));
  }

  void set_bits(int64_t row, int64_t column, uint64_t bits) const {
    std::memcpy(data + offset(row, column), &bits, size_of(dtype));
  }
  void set(int64_t row, int64_t column, float value) const {
    set_bits(row, column, bits_of(dtype, value));
  }

  template <class Body>
  void for_each(Body body) const {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) body(row, column);
    }
  }
  template <class Value>
  Matrix with_values(Value value) const {
    for_each([&](int64_t row, int64_t column) { set(row, column, value(row, column)); });
    return *this;
  }
  template <class Bits>
  Matrix with_bits(Bits bits) const {
    for_each([&](int64_t row, int64_t column) { set_bits(row, column, bits(row, column)); });
    return *this;
  }

 private:
  int64_t offset(int64_t row, int64_t column) const {
    return (row * strides[0] + column * strides[1]) * size_of(dtype);
  }

  std::shared_ptr<void> memory_;
};

// As torch.set_flush_denormal does it.
inline void flush_subnormals(bool on) {
#if defined(__aarch64__)
  __asm__ volatile("msr fpcr, %0" ::"r"(uint64_t(on) << 24) : "memory");
#elif defined(__x86_64__)
  __builtin_ia32_ldmxcsr(on ? 0x9FC0 : 0x1F80);
#endif
}

// Of all the codes that were checked, to compare one architecture with another.
inline uint64_t digest_of_codes = 0;

// Calls run(outputs) in every tier, and exits unless it gives the bits expected, NaN payloads
// aside. The outputs start as copies of `initial`, or as junk.
template <class Run>
void expect(const std::string& what, const std::vector<Matrix>& expected, Run run,
            const std::vector<Matrix>& initial = {}) {
  std::vector<Matrix> outputs;
  for (const Matrix& each : expected) outputs.emplace_back(each.dtype, each.rows, each.columns);
  for (const std::string& tier : supported_tiers()) {
    for (size_t i = 0; i < outputs.size(); ++i) {
      std::memset(outputs[i].data, 0x55, outputs[i].bytes());
      if (i < initial.size()) std::memcpy(outputs[i].data, initial[i].data, outputs[i].bytes());
    }
    set_tier(tier);
    flush_subnormals(true);
    run(outputs);
    flush_subnormals(false);
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Matrix &got = outputs[i], &wanted = expected[i];
      if (std::memcmp(got.data, wanted.data, got.bytes()) == 0) continue;
      got.for_each([&](int64_t row, int64_t column) {
        if (got.bits(row, column) == wanted.bits(row, column)) return;
        if (std::isnan(got.value(row, column)) && std::isnan(wanted.value(row, column))) return;
        std::printf("%s: %s: output %d, of type %d and %d x %d, has %#x for %#x at (%d, %d)\n",
                    tier.c_str(), what.c_str(), int(i), int(got.dtype), int(got.rows),
                    int(got.columns), got.bits(row, column), wanted.bits(row, column), int(row),
                    int(column));
        std::exit(1);
      });
    }
  }
  for (const Matrix& each : outputs) {
    for (int64_t i = 0; each.dtype == DType::kCodes && i < each.numel(); ++i) {
      digest_of_codes = digest_of_codes * 257 + uint8_t(each.data[i]);
    }
  }
}

}  // namespace lowp
