#include "cpu/arguments.h"

namespace py = pybind11;

namespace lowp {
namespace {

// DLPack's C exchange interface, version 1, describes a tensor ten times faster than its
// attributes.
struct Described {
  char* data;
  int32_t device_type, device_index, rank;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *sizes, *strides;
  uint64_t byte_offset;
};
struct Exchange {
  uint32_t major_version, minor_version;
  const Exchange* older;
  void* other_functions[3];
  int (*describe)(void* object, Described* out);
};
constexpr int32_t kCpu = 1;

const Exchange* exchange = nullptr;
PyTypeObject* tensor_type = nullptr;
py::handle untyped_storage, nbytes, storage_offset, dtype_name, uint8;  // looked up once

std::optional<DType> dtype_of(const Described& tensor) {
  switch (tensor.type_code << 8 | tensor.bits) {
    case 1 << 8 | 8:
      return DType::kCodes;
    case 2 << 8 | 16:
      return DType::kFloat16;
    case 2 << 8 | 32:
      return DType::kFloat32;
    case 4 << 8 | 16:
      return DType::kBFloat16;
    default:
      return std::nullopt;
  }
}

py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

py::object call(py::handle object, py::handle method) {
  return owned(PyObject_Vectorcall(method.ptr(), &object.ptr(), 1, nullptr));
}

bool fits_its_storage(const Tensor& tensor, py::handle object) {
  const int64_t offset = PyLong_AsLongLong(call(object, storage_offset).ptr());
  const int64_t held = PyLong_AsLongLong(call(call(object, untyped_storage), nbytes).ptr());
  return tensor.storage_needed(offset) <= held;
}

}  // namespace

void learn_tensors(py::handle torch) {
  const py::object type = torch.attr("Tensor");
  const auto capsule = type.attr("__dlpack_c_exchange_api__").cast<py::capsule>();
  exchange = capsule.get_pointer<Exchange>();
  while (exchange && exchange->major_version != 1) exchange = exchange->older;
  if (!exchange || !exchange->describe) throw py::attribute_error("it has no DLPack version 1");
  tensor_type = reinterpret_cast<PyTypeObject*>(type.ptr());
  untyped_storage = py::getattr(type, "untyped_storage").release();
  storage_offset = py::getattr(type, "storage_offset").release();
  nbytes = py::getattr(torch.attr("UntypedStorage"), "nbytes").release();
  uint8 = py::getattr(torch, "uint8").release();
  dtype_name = PyUnicode_InternFromString("dtype");
}

std::optional<Tensor> read_tensor(py::handle object) {
  Described seen;
  if (exchange->describe(object.ptr(), &seen) != 0) {
    PyErr_Clear();  // it is sparse, say. The op's checks will name that.
    return std::nullopt;
  }
  const std::optional<DType> dtype = dtype_of(seen);
  if (seen.device_type != kCpu || !dtype) return std::nullopt;
  return Tensor{seen.data + seen.byte_offset, *dtype, Sizes(seen.sizes, seen.sizes + seen.rank),
                Sizes(seen.strides, seen.strides + seen.rank)};
}

bool Arguments::read(PyObject* const* objects, size_t count) {
  if (count > tensors.size()) return false;
  objects_ = objects;
  count_ = count;
  signature_.reserve(256);
  for (size_t i = 0; i < count; ++i) {
    if (!PyObject_TypeCheck(objects[i], tensor_type)) {
      if (!sign(objects[i])) return false;
      continue;
    }
    const std::optional<Tensor>& tensor = tensors[i] = read_tensor(objects[i]);
    if (!tensor || !fits_its_storage(*tensor, objects[i])) return false;
    // DLPack describes uint4 and its like as uint8.
    if (tensor->dtype == DType::kCodes && !py::getattr(objects[i], dtype_name).is(uint8))
      return false;
    sign(char(tensor->dtype), tensor->sizes.data(), tensor->sizes.size() * sizeof(int64_t));
  }
  return true;
}

py::object Arguments::pass_to(py::handle function) const {
  return owned(PyObject_Vectorcall(function.ptr(), objects_, count_, nullptr));
}

bool Arguments::sign(PyObject* object) {
  if (PyUnicode_Check(object)) {
    const auto text = py::cast<std::string>(object);
    sign('s', text.data(), text.size());
  } else if (PyFloat_Check(object)) {
    const double value = PyFloat_AS_DOUBLE(object);
    sign('f', &value, sizeof value);
  } else if (PyLong_Check(object)) {
    const auto value = py::cast<int64_t>(object);
    sign('i', &value, sizeof value);
  } else if (PyList_Check(object)) {
    for (py::handle item : py::handle(object)) {
      if (!sign(item.ptr())) return false;
    }
    sign('l', "", 0);
  } else if (object == Py_None || Py_TYPE(object)->tp_name == std::string_view("torch.dtype")) {
    sign('o', &object, sizeof object);  // there is one object for each value
  } else {
    return false;
  }
  return true;
}

void Arguments::sign(char kind, const void* bytes, size_t count) {
  const size_t header = count << 8 | uint8_t(kind);
  signature_.append(reinterpret_cast<const char*>(&header), sizeof header);
  signature_.append(static_cast<const char*>(bytes), count);
}

}  // namespace lowp
