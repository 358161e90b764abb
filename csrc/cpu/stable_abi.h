// The part of torch's stable C ABI that a kernel needs. Its functions are found by name at run
// time, so one binary serves every version of torch from 2.10 on.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "common/tensor.h"

namespace lowp::stable {

using Value = uint64_t;  // one argument or result. The kernel owns what its arguments point to.
using Kernel = void (*)(Value* stack, uint64_t arguments, uint64_t results);

void connect(const std::function<uintptr_t(const char* name)>& address_of);

// Makes it the CPU kernel of an op in torch.ops.lowp.
void implement(const char* op, Kernel kernel);

std::optional<Value> take_optional(Value value);
DType dtype_of(Value value);
double float_of(Value value);

// Keeps a dense CPU tensor alive.
class Owned {
 public:
  explicit Owned(std::optional<Value> value);
  Owned(DType dtype, const Sizes& sizes);  // a new contiguous one

  // Throws if its type is unknown to the kernels, or its storage has been freed or shrunk.
  std::optional<Tensor> view() const;
  char* data() const;
  Tensor contiguous_view();  // of a copy, if need be
  Value release() { return reinterpret_cast<Value>(handle_.release()); }

 private:
  struct Delete {
    void operator()(void* handle) const;
  };
  std::unique_ptr<void, Delete> handle_;
};

}  // namespace lowp::stable
