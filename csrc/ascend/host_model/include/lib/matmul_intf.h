// Takes the place of Ascend C's header of this name: the cube-only matmul, from GM to GM.
#pragma once

#ifndef ASCENDC_CUBE_ONLY
#error "define ASCENDC_CUBE_ONLY first, or the library expects vector cores to drive the cube"
#endif

#include "ascend/host_model/cube.h"

enum class CubeFormat { ND };

// No option changes a result.
struct MatmulConfig {};
constexpr MatmulConfig GetMDLConfig(bool, bool, uint32_t, bool, bool, bool, bool) { return {}; }

namespace AscendC {

template <TPosition kPosition, CubeFormat, class Element, bool kMayTranspose = false>
struct MatmulType {
  static_assert(kPosition == TPosition::GM);
  using T = Element;
  static constexpr bool isTrans = kMayTranspose;
};

template <class A, class B, class C, class Bias, const MatmulConfig&>
class MatmulImpl {
  using T = typename A::T;
  static_assert(std::is_same_v<T, typename B::T> && std::is_same_v<typename C::T, float>);
  static_assert(lowp::model::kIsOneOf<T, hifloat8_t, bfloat16_t, float>, "not a type of the cube");

 public:
  void SetSubBlockIdx(uint8_t index) { is_addressed_ = index == 0; }

  void Init(const tiling::TCubeTiling* tiling, TPipe*) {
    lowp::model::require(is_addressed_, "Init needs SetSubBlockIdx(0) first");
    lowp::model::check_cube_tiling(*tiling, sizeof(T));
    tiling_ = tiling;
    SetOrgShape(tiling->M, tiling->N, tiling->Ka, tiling->Kb, 0);
  }

  void SetOrgShape(int m, int n, int ka, int kb, int kc) {
    lowp::model::require(!a_ && !b_, "SetOrgShape must come before SetTensorA and SetTensorB");
    whole_ = {m, n, ka, kb, kc == 0 ? n : kc};
  }

  void SetSingleShape(int m, int n, int k) {
    lowp::model::require(tiling_ != nullptr, "a matmul was used before Init or after End");
    lowp::model::require(m > 0 && n > 0 && k > 0 && m <= tiling_->singleCoreM &&
                             n <= tiling_->singleCoreN && k <= tiling_->singleCoreK,
                         "a matmul's shape is empty, or larger than its tiling");
    m_ = m, n_ = n, k_ = k;
  }

  void SetTensorA(const GlobalTensor<T>& a, bool transpose) {
    lowp::model::require(A::isTrans || !transpose, "A's MatmulType does not allow a transpose");
    a_ = a.data, transpose_a_ = transpose;
  }

  void SetTensorB(const GlobalTensor<T>& b, bool transpose) {
    lowp::model::require(B::isTrans || !transpose, "B's MatmulType does not allow a transpose");
    b_ = b.data, transpose_b_ = transpose;
  }

  void IterateAll(const GlobalTensor<float>& c, uint8_t atomic) {
    using namespace lowp::model;
    require(tiling_ && a_ && b_ && m_ > 0, "IterateAll needs Init, both operands and a shape");
    require(atomic <= 1, "the model has the atomic add only");
    multiply(fetch(a_, m_, k_, transpose_a_ ? whole_.m : whole_.ka, transpose_a_),
             fetch(b_, k_, n_, transpose_b_ ? whole_.kb : whole_.n, transpose_b_), m_, n_, k_,
             c.data, whole_.kc, atomic);
    core().is_cube_busy = true;
  }

  void End() {
    tiling_ = nullptr;  // with unit flags, End undoes part of Init
    lowp::model::core().is_cube_busy = false;
  }

 private:
  const tiling::TCubeTiling* tiling_ = nullptr;
  struct {
    int m, n, ka, kb, kc;
  } whole_ = {};
  int m_ = 0, n_ = 0, k_ = 0;
  const T *a_ = nullptr, *b_ = nullptr;
  bool is_addressed_ = false, transpose_a_ = false, transpose_b_ = false;
};

}  // namespace AscendC
