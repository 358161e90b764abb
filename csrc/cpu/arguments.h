// The arguments of an op, read from the Python objects that the dispatcher hands to a kernel.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <optional>
#include <string>

#include "common/tensor.h"

namespace lowp {

// Learns from the module how to read its tensors.
void learn_tensors(pybind11::handle torch);

// None unless it is a dense CPU tensor, of a type that HiF8's ops take.
std::optional<Tensor> read_tensor(pybind11::handle object);

class Arguments {
 public:
  // False if there is one that only the Python kernel can take, or refuse.
  bool read(PyObject* const* objects, size_t count);

  // All that the op's checks and its results' shapes depend on.
  const std::string& signature() const { return signature_; }

  pybind11::object pass_to(pybind11::handle function) const;

  // The dispatcher leaves out the last arguments where they equal their defaults.
  bool has(size_t index) const { return index < count_ && objects_[index] != Py_None; }
  template <class Value>
  Value get(size_t index, Value otherwise) const {
    return has(index) ? pybind11::cast<Value>(objects_[index]) : otherwise;
  }

  std::array<std::optional<Tensor>, 7> tensors;  // by position

 private:
  bool sign(PyObject* object);
  void sign(char kind, const void* bytes, size_t count);

  PyObject* const* objects_ = nullptr;
  size_t count_ = 0;
  std::string signature_;
};

}  // namespace lowp
