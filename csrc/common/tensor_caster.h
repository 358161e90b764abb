// Tensors cross from Python as the tuples of _backends/views.py, so nothing links to torch.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "common/tensor.h"

template <>
struct pybind11::detail::type_caster<lowp::Tensor> {
  PYBIND11_TYPE_CASTER(lowp::Tensor, const_name("tuple"));

  bool load(handle source, bool convert) {
    using Fields = std::tuple<uintptr_t, int64_t, int, int64_t, lowp::Sizes, lowp::Sizes>;
    make_caster<Fields> fields;
    if (!fields.load(source, convert)) return false;
    auto [storage, bytes, dtype, offset, sizes, strides] = cast_op<Fields>(std::move(fields));
    const int64_t element = lowp::size_of(lowp::DType(dtype));
    value = {reinterpret_cast<char*>(storage + offset * element), lowp::DType(dtype),
             std::move(sizes), std::move(strides)};
    if (const int64_t needed = value.storage_needed(offset); needed > bytes) {
      throw value_error("a tensor needs " + std::to_string(needed) +
                        " bytes of storage, but its storage has been resized to " +
                        std::to_string(bytes));
    }
    return true;
  }
};
