#include "ascend/host_model/machine.h"

#include <algorithm>
#include <cfenv>

#include "acl/acl.h"

namespace lowp::model {
namespace {

constexpr uint32_t kMostBuffers = 64;
// Buffers lie far apart here, so that an overrun cannot land in a neighbour.
constexpr uint32_t kSlotBytes = 256 << 10;
constexpr uint32_t kWordBytes = 4;

struct GlobalAccess {
  uintptr_t begin, end;
  int64_t core;
  Access how;
};

// Python's lock, or a test's single thread, keeps to one launch at a time.
alignas(256) uint8_t ub[kMostBuffers * kSlotBytes];
uint32_t stored_by[sizeof(ub) / kWordBytes];  // the vector function that last wrote each word
Core* running = nullptr;
uint64_t vector_functions = 0, launches = 0;
std::vector<GlobalAccess> global_accesses;
thread_local std::vector<std::pair<uintptr_t, int64_t>> global_memory;
thread_local aclError last_status = ACL_SUCCESS;

// The host's rounding and flushing modes must not reach the modelled arithmetic.
struct LaunchScope {
  std::fenv_t saved;

  LaunchScope() {
    std::fegetenv(&saved);
    std::fesetenv(FE_DFL_ENV);
    global_accesses.clear();
  }

  ~LaunchScope() {
    running = nullptr;
    std::fesetenv(&saved);
  }
};

void check_core_is_clean(const Core& core, uint64_t control) {
  for (const Buffer& buffer : core.buffers) {
    require(!buffer.is_taken, "unbalanced queue: the kernel ended with a tensor not freed");
  }
  require(!core.is_flag_set, "the kernel ended with a flag that nothing waited for");
  require(!core.is_cube_busy, "the kernel ended without End() after IterateAll");
  require(core.control == control, "the kernel did not restore the control register");
}

// Nothing orders two cores, or one core's copies in and out, so a write may overlap nothing.
void check_global_accesses() {
  std::sort(global_accesses.begin(), global_accesses.end(),
            [](const GlobalAccess& a, const GlobalAccess& b) { return a.begin < b.begin; });
  GlobalAccess furthest[2] = {};  // of the reads and of the writes so far
  for (const GlobalAccess& access : global_accesses) {
    const GlobalAccess &read = furthest[int(Access::kRead)], &write = furthest[int(Access::kWrite)];
    if (access.how == Access::kWrite && access.begin < write.end) {
      fail(access.core == write.core ? "one core wrote the same bytes twice, with no barrier"
                                     : "two cores wrote the same bytes");
    }
    require(access.begin >= (access.how == Access::kWrite ? read : write).end,
            "a launch both read and wrote the same bytes of global memory");
    if (access.end > furthest[int(access.how)].end) furthest[int(access.how)] = access;
  }
}

}  // namespace

void fail(const char* problem) { throw Fault(problem); }

Device& device() {
  static Device settings;
  return settings;
}

Core& core() {
  require(running != nullptr, "a device call outside any kernel");
  return *running;
}

uint64_t vector_function() { return vector_functions; }

void run_vector_function(const std::function<void()>& function) {
  require(!core().in_vector_function, "a vector function called another");
  ++vector_functions;
  core().in_vector_function = true;
  function();
  core().in_vector_function = false;
}

Buffer& allocate(uint32_t bytes, Pipeline owner) {
  Core& self = core();
  const uint64_t rounded = (uint64_t(bytes) + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
  require(self.ub_used + rounded <= kUbBytes, "the buffers exceed the 248 KiB of UB");
  require(self.buffers.size() < kMostBuffers, "a kernel may have at most 64 buffers");
  self.ub_used += rounded;
  self.buffers.push_back({ub + self.buffers.size() * kSlotBytes, uint32_t(rounded), owner});
  return self.buffers.back();
}

Buffer& buffer_at(const void* address, uint32_t bytes) {
  const uintptr_t offset = uintptr_t(address) - uintptr_t(ub);
  std::deque<Buffer>& buffers = core().buffers;
  require(offset / kSlotBytes < buffers.size() &&
              offset % kSlotBytes + bytes <= buffers[offset / kSlotBytes].bytes,
          "an access to UB is out of range");
  return buffers[offset / kSlotBytes];
}

void touch_local(const void* address, uint32_t bytes, uint32_t alignment, Pipeline by, Access how) {
  Buffer& buffer = buffer_at(address, bytes);
  require((uintptr_t(address) & (alignment - 1)) == 0, "an address in UB is misaligned");
  require(buffer.owner == by, "a pipeline used a buffer that its queue had not handed to it");
  require(running->in_vector_function == (by == Pipeline::kVector),
          "registers belong inside a vector function, and copies outside");
  if (by != Pipeline::kVector) return;

  uint32_t* stamps = stored_by + (uintptr_t(address) - uintptr_t(ub)) / kWordBytes;
  const uint32_t words = (bytes + kWordBytes - 1) / kWordBytes, stamp = vector_functions;
  uint32_t clashes = 0;
  for (uint32_t i = 0; i < words; ++i) clashes += stamps[i] == stamp;
  require(clashes == 0, "a vector function touched what it had stored, with no LocalMemBar");
  if (how == Access::kWrite) {
    std::fill_n(stamps, words, stamp);
    buffer.written_by = vector_functions;
  }
}

void touch_global(const void* address, int64_t bytes, Access how) {
  const uintptr_t begin = uintptr_t(address), end = begin + bytes;
  const auto holds = [&](const auto& region) {
    return region.first <= begin && begin <= end && end <= region.first + region.second;
  };
  require(std::any_of(global_memory.begin(), global_memory.end(), holds),
          "an access to global memory is out of range");
  GlobalAccess* last = global_accesses.empty() ? nullptr : &global_accesses.back();
  if (last && last->end == begin && last->core == core().index && last->how == how) {
    last->end = end;
  } else {
    global_accesses.push_back({begin, end, core().index, how});
  }
}

void set_global_memory(std::vector<std::pair<uintptr_t, int64_t>> regions) {
  global_memory = std::move(regions);
}

void run_on_cores(uint32_t cores, const std::function<void()>& kernel) {
  require(cores >= 1 && cores <= 65535, "a launch takes 1 to 65535 blocks");
  if (device().launch_status != ACL_SUCCESS) {
    last_status = device().launch_status;
    return;
  }
  const LaunchScope scope;
  ++launches;
  for (uint32_t index = 0; index < cores; ++index) {
    // An earlier kernel may have left saturation on or off. This choice has no period, so no
    // kernel in a repeated sequence of launches always meets the same one.
    const uint64_t is_unsaturated = (__builtin_parityll(launches) + index) & 1;
    const uint64_t control = 1ull << kGlobalModeBit | is_unsaturated << kUnsaturatedBit;
    Core state = {index, cores, control};
    running = &state;
    kernel();
    check_core_is_clean(state, control);
  }
  check_global_accesses();
}

}  // namespace lowp::model

aclError aclrtGetDevice(int32_t* device) {
  *device = 0;
  return ACL_SUCCESS;
}

aclError aclrtGetDeviceInfo(uint32_t, aclrtDevAttr attribute, int64_t* value) {
  const lowp::model::Device& device = lowp::model::device();
  *value = attribute == ACL_DEV_ATTR_CUBE_CORE_NUM ? device.cube_cores : device.vector_cores;
  // Any call that fails leaves its status with the thread, and no later success removes it.
  if (device.query_status != ACL_SUCCESS) lowp::model::last_status = device.query_status;
  return device.query_status;
}

aclError aclrtGetLastError(aclrtLastErrLevel) {
  return std::exchange(lowp::model::last_status, ACL_SUCCESS);
}

const char* aclGetRecentErrMsg() { return "the host model was told to fail"; }
