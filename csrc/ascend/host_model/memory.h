// Tensors, queues, flags and copies.
#pragma once

#include <type_traits>

#include "ascend/host_model/formats.h"
#include "ascend/host_model/machine.h"

namespace lowp::model {

template <class T, class... Options>
constexpr bool kIsOneOf = (std::is_same_v<T, Options> || ...);

// The buffers of a TQue. Each goes from its producer's pipeline to its consumer's, and back.
class Queue {
 public:
  Queue(bool is_inbound, size_t depth) : is_inbound_(is_inbound), depth_(depth) {}

  void add_buffers(int count, uint32_t bytes);
  void* take();
  void push(const void* data);
  void* pop();
  void give_back(const void* data);

 private:
  Pipeline producer() const { return is_inbound_ ? Pipeline::kCopyIn : Pipeline::kVector; }
  Pipeline consumer() const { return is_inbound_ ? Pipeline::kVector : Pipeline::kCopyOut; }
  Buffer& own(const void* data);

  const bool is_inbound_;
  const size_t depth_;
  std::deque<Buffer*> buffers_, queued_;
};

// `count` runs of `bytes`. The gaps between them count bytes in global memory and blocks in UB.
struct Bursts {
  uint32_t count, bytes;
  int64_t global_gap, local_gap;
};

void copy_in(void* local, const void* global, Bursts bursts, uint32_t element_bytes);
void copy_out(void* global, const void* local, Bursts bursts, uint32_t element_bytes);
void check_scalar_read(const void* local, uint32_t bytes);

}  // namespace lowp::model

namespace AscendC {

enum class TPosition { GM, VECIN, VECOUT, VECCALC };
enum class HardEvent { V_S };
using TEventID = int8_t;

template <class T>
struct GlobalTensor {
  T* data = nullptr;

  void SetGlobalBuffer(T* address) { data = address; }

  T GetValue(uint64_t index) const {
    lowp::model::touch_global(data + index, sizeof(T), lowp::model::Access::kRead);
    return data[index];
  }
};

template <class T>
struct LocalTensor {
  T* data = nullptr;

  uint64_t GetPhyAddr() const { return reinterpret_cast<uint64_t>(data); }

  T GetValue(uint32_t index) const {
    lowp::model::check_scalar_read(data + index, sizeof(T));
    return data[index];
  }
};

template <TPosition kPosition, int32_t kDepth>
struct TQue {
  static_assert(kPosition == TPosition::VECIN || kPosition == TPosition::VECOUT);
  lowp::model::Queue queue{kPosition == TPosition::VECIN, kDepth};

  template <class T>
  LocalTensor<T> AllocTensor() {
    return {static_cast<T*>(queue.take())};
  }

  template <class T>
  void EnQue(const LocalTensor<T>& tensor) {
    queue.push(tensor.data);
  }

  template <class T>
  LocalTensor<T> DeQue() {
    return {static_cast<T*>(queue.pop())};
  }

  template <class T>
  void FreeTensor(LocalTensor<T>& tensor) {
    queue.give_back(tensor.data);
  }
};

template <TPosition kPosition>
struct TBuf {
  static_assert(kPosition == TPosition::VECCALC);
  void* data = nullptr;

  template <class T>
  LocalTensor<T> Get() {
    return {static_cast<T*>(data)};
  }
};

class TPipe {
 public:
  TPipe() {
    lowp::model::Core& core = lowp::model::core();
    lowp::model::require(!std::exchange(core.has_pipe, true), "a kernel may have one TPipe");
    core.control |= 1ull << lowp::model::kGlobalModeBit;
  }

  template <TPosition kPosition, int32_t kDepth>
  void InitBuffer(TQue<kPosition, kDepth>& queue, uint8_t count, uint32_t bytes) {
    queue.queue.add_buffers(count, bytes);
  }

  template <TPosition kPosition>
  void InitBuffer(TBuf<kPosition>& buffer, uint32_t bytes) {
    buffer.data = lowp::model::allocate(bytes, lowp::model::Pipeline::kVector).data;
    std::memset(buffer.data, lowp::model::kPoison, bytes);
  }

  TEventID FetchEventID(HardEvent) { return 0; }
};

template <HardEvent>
void SetFlag(TEventID) {
  lowp::model::Core& core = lowp::model::core();
  lowp::model::require(!std::exchange(core.is_flag_set, true), "a flag was set twice");
  core.flagged = lowp::model::vector_function();
}

template <HardEvent>
void WaitFlag(TEventID) {
  lowp::model::Core& core = lowp::model::core();
  lowp::model::require(std::exchange(core.is_flag_set, false), "a wait for a flag never set");
  core.awaited = core.flagged;
}

struct DataCopyExtParams {
  uint16_t blockCount;
  uint32_t blockLen;
  int64_t srcStride, dstStride;

  DataCopyExtParams(uint16_t count, uint32_t bytes, int64_t source_gap, int64_t target_gap,
                    uint32_t)
      : blockCount(count), blockLen(bytes), srcStride(source_gap), dstStride(target_gap) {}
};

// Only the default, which asks for no padding.
template <class T>
struct DataCopyPadExtParams {};

template <class T>
void DataCopyPad(const LocalTensor<T>& target, const GlobalTensor<T>& source,
                 const DataCopyExtParams& how, const DataCopyPadExtParams<T>&) {
  static_assert(!std::is_same_v<T, hifloat8_t>, "DataCopyPad moves codes as uint8_t");
  lowp::model::copy_in(target.data, source.data,
                       {how.blockCount, how.blockLen, how.srcStride, how.dstStride}, sizeof(T));
}

template <class T>
void DataCopyPad(const GlobalTensor<T>& target, const LocalTensor<T>& source,
                 const DataCopyExtParams& how) {
  static_assert(!std::is_same_v<T, hifloat8_t>, "DataCopyPad moves codes as uint8_t");
  lowp::model::copy_out(target.data, source.data,
                        {how.blockCount, how.blockLen, how.dstStride, how.srcStride}, sizeof(T));
}

}  // namespace AscendC
