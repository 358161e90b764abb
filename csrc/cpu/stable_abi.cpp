#include "cpu/stable_abi.h"

#include <cstring>
#include <stdexcept>
#include <string>

#include "cpu/threads.h"

namespace lowp::stable {
namespace {

constexpr uint64_t kAbiVersion = 2ull << 56 | 10ull << 48;

template <class Result>
using Getter = int32_t (*)(void* tensor, Result* result);

struct {
  int32_t (*new_library)(const char* space, const char* key, const char* file, uint32_t line,
                         void** library);
  int32_t (*implement)(void* library, const char* op, Kernel kernel, uint64_t version);
  int32_t (*empty)(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                   int32_t device_type, int32_t device_index, void** tensor);
  int32_t (*copy)(void* target, void* source, int32_t non_blocking);
  int32_t (*drop)(void* tensor);
  Getter<int64_t> rank, offset, storage_bytes;
  Getter<const int64_t*> sizes, strides;
  Getter<int32_t> dtype;
  Getter<const void*> data;
  int32_t cpu, dtypes[4];  // torch's numbers, for the first types of DType
} torch;

void check(int32_t status) {
  if (status != 0) throw std::runtime_error("torch could not read or allocate a tensor");
}

template <class Result>
Result get(Getter<Result> getter, void* tensor) {
  Result result;
  check(getter(tensor, &result));
  return result;
}

}  // namespace

void connect(const std::function<uintptr_t(const char*)>& address_of) {
  const auto find = [&](auto& function, const char* name) {
    function = reinterpret_cast<std::decay_t<decltype(function)>>(address_of(name));
  };
  const auto constant = [&](const char* name) {
    return reinterpret_cast<int32_t (*)()>(address_of(name))();
  };
  ThreadPool pool;
  find(pool.parallel_for, "torch_parallel_for");
  find(pool.get_num_threads, "torch_get_num_threads");
  set_thread_pool(pool);
  find(torch.new_library, "aoti_torch_library_init_impl");
  find(torch.implement, "torch_library_impl");
  find(torch.empty, "aoti_torch_empty_strided");
  find(torch.copy, "aoti_torch_copy_");
  find(torch.drop, "aoti_torch_delete_tensor_object");
  find(torch.rank, "aoti_torch_get_dim");
  find(torch.offset, "aoti_torch_get_storage_offset");
  find(torch.storage_bytes, "aoti_torch_get_storage_size");
  find(torch.sizes, "aoti_torch_get_sizes");
  find(torch.strides, "aoti_torch_get_strides");
  find(torch.dtype, "aoti_torch_get_dtype");
  find(torch.data, "torch_get_const_data_ptr");
  torch.cpu = constant("aoti_torch_device_type_cpu");
  torch.dtypes[int(DType::kFloat32)] = constant("aoti_torch_dtype_float32");
  torch.dtypes[int(DType::kBFloat16)] = constant("aoti_torch_dtype_bfloat16");
  torch.dtypes[int(DType::kFloat16)] = constant("aoti_torch_dtype_float16");
  torch.dtypes[int(DType::kCodes)] = constant("aoti_torch_dtype_uint8");
}

void implement(const char* op, Kernel kernel) {
  void* library;  // never deleted, since that would take the kernel away
  check(torch.new_library("lowp", "CPU", "stable_abi.cpp", __LINE__, &library));
  check(torch.implement(library, op, kernel, kAbiVersion));
}

std::optional<Value> take_optional(Value value) {
  const std::unique_ptr<Value> boxed(reinterpret_cast<Value*>(value));
  return boxed ? std::optional(*boxed) : std::nullopt;
}

DType dtype_of(Value value) {
  for (size_t i = 0; i < std::size(torch.dtypes); ++i) {
    if (torch.dtypes[i] == int32_t(value)) return DType(i);
  }
  throw std::invalid_argument("a type must be float32, bfloat16, float16 or uint8");
}

double float_of(Value value) {
  double result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

Owned::Owned(std::optional<Value> value) : handle_(reinterpret_cast<void*>(value.value_or(0))) {}

Owned::Owned(DType dtype, const Sizes& sizes) {
  Sizes strides(sizes.size(), 1);
  for (size_t i = sizes.size(); i > 1; --i) {
    strides[i - 2] = strides[i - 1] * std::max<int64_t>(sizes[i - 1], 1);
  }
  void* made;
  check(torch.empty(int64_t(sizes.size()), sizes.data(), strides.data(), torch.dtypes[int(dtype)],
                    torch.cpu, -1, &made));
  handle_.reset(made);
}

void Owned::Delete::operator()(void* handle) const { torch.drop(handle); }

char* Owned::data() const {
  return static_cast<char*>(const_cast<void*>(get(torch.data, handle_.get())));
}

std::optional<Tensor> Owned::view() const {
  void* const handle = handle_.get();
  if (!handle) return std::nullopt;
  const int64_t rank = get(torch.rank, handle);
  const int64_t *sizes = get(torch.sizes, handle), *strides = get(torch.strides, handle);
  Tensor tensor = {nullptr, dtype_of(get(torch.dtype, handle)), Sizes(sizes, sizes + rank),
                   Sizes(strides, strides + rank)};
  if (tensor.storage_needed(get(torch.offset, handle)) > get(torch.storage_bytes, handle)) {
    throw std::invalid_argument("a tensor's storage has been freed or shrunk");
  }
  tensor.data = data();
  return tensor;
}

Tensor Owned::contiguous_view() {
  Tensor tensor = view().value();
  if (tensor.is_contiguous()) return tensor;
  Owned copy(tensor.dtype, tensor.sizes);
  check(torch.copy(copy.handle_.get(), handle_.get(), 0));
  handle_.swap(copy.handle_);
  return *view();
}

}  // namespace lowp::stable
