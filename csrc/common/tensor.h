// What the native code knows of a tensor. The caller has checked types and shapes.
#pragma once

#include <cstdint>
#include <vector>

#include "common/types.h"

namespace lowp {

using Sizes = std::vector<int64_t>;

struct Tensor {
  char* data = nullptr;
  DType dtype = DType::kFloat32;
  Sizes sizes;
  Sizes strides;  // in elements

  int64_t numel() const {
    int64_t count = 1;
    for (int64_t size : sizes) count *= size;
    return count;
  }
  int64_t bytes() const { return numel() * size_of(dtype); }

  // In bytes. Sharding libraries free a parameter by resizing its storage, and keep its shape.
  int64_t storage_needed(int64_t offset) const {
    for (size_t i = 0; i < sizes.size(); ++i) offset += (sizes[i] - 1) * strides[i];
    return numel() == 0 ? 0 : (offset + 1) * size_of(dtype);
  }
  bool is_contiguous() const {
    int64_t expected = 1;
    for (size_t i = sizes.size(); i-- > 0; expected *= sizes[i]) {
      if (sizes[i] != 1 && strides[i] != expected) return numel() == 0;
    }
    return true;
  }
};

}  // namespace lowp
