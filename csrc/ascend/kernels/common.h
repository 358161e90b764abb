// What the vector and cube kernels share.
#pragma once

#include "ascend/arguments.h"
#include "kernel_operator.h"

namespace lowp::ascend {

__aicore__ inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

__aicore__ inline int64_t clamped(int64_t value, int64_t low, int64_t high) {
  return value < low ? low : smaller(value, high);
}

__aicore__ inline int64_t pieces(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }

template <class T>
__aicore__ inline AscendC::GlobalTensor<T> global(Address address, int64_t offset) {
  AscendC::GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address) + offset);
  return tensor;
}

// By default, casts and the cube turn NaN into 0 and Inf into the largest value, which would hide
// an overflow from GradScaler. Declare this before the TPipe, whose destructor awaits all work.
class KeepInfAndNan {
 public:
  __aicore__ inline KeepInfAndNan() {
    was_global_ = AscendC::GetCtrlSpr<kGlobalModeBit, kGlobalModeBit>();
    was_unsaturated_ = AscendC::GetCtrlSpr<kUnsaturatedBit, kUnsaturatedBit>();
    set(1, 1);
  }

  __aicore__ inline ~KeepInfAndNan() { set(was_global_, was_unsaturated_); }

 private:
  static constexpr int8_t kGlobalModeBit = 60;
  static constexpr int8_t kUnsaturatedBit = 48;

  __aicore__ static inline void set(int64_t is_global, int64_t is_unsaturated) {
    AscendC::SetCtrlSpr<kGlobalModeBit, kGlobalModeBit>(is_global);
    AscendC::SetCtrlSpr<kUnsaturatedBit, kUnsaturatedBit>(is_unsaturated);
  }

  int64_t was_global_, was_unsaturated_;
};

}  // namespace lowp::ascend
