// Takes the place of Ascend C's header of this name, with just the calls that the kernels make.
#pragma once

#define __global__
#define __vector__
#define __cube__
#define __aicore__
#define __simd_vf__
#define __simd_callee__
#define __gm__
#define __ubuf__

#include "ascend/host_model/casts.h"
#include "ascend/host_model/memory.h"
#include "ascend/host_model/registers.h"

namespace AscendC {

inline int64_t GetBlockIdx() { return lowp::model::core().index; }
inline int64_t GetBlockNum() { return lowp::model::core().count; }

template <int8_t kFirst, int8_t kLast>
int64_t GetCtrlSpr() {
  static_assert(kFirst == kLast, "the model has single control bits only");
  return lowp::model::core().control >> kFirst & 1;
}

template <int8_t kFirst, int8_t kLast>
void SetCtrlSpr(int64_t value) {
  using namespace lowp::model;
  static_assert(kFirst == kLast && (kFirst == kGlobalModeBit || kFirst == kUnsaturatedBit),
                "the model has the saturation bits only");
  core().control = (core().control & ~(1ull << kFirst)) | uint64_t(value & 1) << kFirst;
}

}  // namespace AscendC

template <auto kFunction, class... Arguments>
void asc_vf_call(Arguments... arguments) {
  static_assert(((std::is_pointer_v<Arguments> || std::is_arithmetic_v<Arguments>) && ...),
                "a vector function takes pointers and basic types only");
  lowp::model::run_vector_function([&] { kFunction(arguments...); });
}
