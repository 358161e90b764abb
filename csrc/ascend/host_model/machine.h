// The modelled NPU: its cores, which run one after another, and the rules that they enforce.
//
// A sequential model cannot show a race by its effect. So it tracks who may touch what, and throws
// a Fault at the first access that the hardware would not have ordered.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace lowp::model {

constexpr uint32_t kUbBytes = 248 << 10;
constexpr uint32_t kBlockBytes = 32;
constexpr uint8_t kPoison = 0xFF;  // NaN in every float type
constexpr int kGlobalModeBit = 60, kUnsaturatedBit = 48;

struct Fault : std::runtime_error {
  explicit Fault(const std::string& problem) : runtime_error("Ascend host model: " + problem) {}
};

[[noreturn]] void fail(const char* problem);

inline void require(bool condition, const char* problem) {
  if (!condition) fail(problem);
}

// What the runtime reports. Tests change it.
struct Device {
  int64_t vector_cores = 64, cube_cores = 32;
  int query_status = 0, launch_status = 0;
};
Device& device();

enum class Pipeline { kNone, kCopyIn, kVector, kCopyOut };
enum class Access { kRead, kWrite };

struct Buffer {
  uint8_t* data;
  uint32_t bytes;
  Pipeline owner;  // the one pipeline that a queue's events have cleared to use it
  bool is_taken = false;
  uint64_t written_by = 0;  // the last vector function that stored to it
};

struct Core {
  int64_t index, count;
  uint64_t control;
  std::deque<Buffer> buffers = {};
  uint32_t ub_used = 0;
  int inbound_buffers = 0, outbound_buffers = 0;
  bool has_pipe = false, in_vector_function = false, is_flag_set = false, is_cube_busy = false;
  // Vector functions are numbered in order. The scalar unit has waited for those up to `awaited`.
  uint64_t flagged = 0, awaited = 0;
};

Core& core();
uint64_t vector_function();
void run_vector_function(const std::function<void()>& function);

Buffer& allocate(uint32_t bytes, Pipeline owner);
Buffer& buffer_at(const void* address, uint32_t bytes);

// Each of these checks an access and records it.
void touch_local(const void* address, uint32_t bytes, uint32_t alignment, Pipeline by, Access how);
void touch_global(const void* address, int64_t bytes, Access how);

// The address and size of all that this thread's next kernels may touch in global memory.
void set_global_memory(std::vector<std::pair<uintptr_t, int64_t>> regions);

void run_on_cores(uint32_t cores, const std::function<void()>& kernel);

// What the build puts in place of `kernel<<<cores, 0, stream>>>`.
template <class... Arguments>
auto launch(void (*kernel)(Arguments...), uint32_t cores, uint32_t, void*) {
  return [=](Arguments... arguments) { run_on_cores(cores, [&] { kernel(arguments...); }); };
}

}  // namespace lowp::model
