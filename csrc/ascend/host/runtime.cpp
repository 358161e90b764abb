#include "ascend/host/runtime.h"

#include <stdexcept>
#include <string>

#include "acl/acl.h"

namespace lowp::ascend {
namespace {

void check(aclError status, const char* action, const char* subject) {
  if (status == ACL_SUCCESS) return;
  const char* detail = aclGetRecentErrMsg();
  throw std::runtime_error(std::string(action) + " " + subject + " failed with ACL status " +
                           std::to_string(status) + (detail ? std::string(": ") + detail : ""));
}

int64_t cores(aclrtDevAttr kind) {
  int32_t device = 0;
  int64_t count = 0;
  check(aclrtGetDevice(&device), "calling", "aclrtGetDevice");
  check(aclrtGetDeviceInfo(device, kind, &count), "calling", "aclrtGetDeviceInfo");
  if (count < 1) {
    throw std::runtime_error("NPU " + std::to_string(device) + " reports " + std::to_string(count) +
                             " cores of a kind that the kernels need");
  }
  return count;
}

}  // namespace

int64_t vector_cores() { return cores(ACL_DEV_ATTR_VECTOR_CORE_NUM); }

int64_t cube_cores() { return cores(ACL_DEV_ATTR_CUBE_CORE_NUM); }

void checked_launch(const char* kernel, const std::function<void()>& launch) {
  // The thread also keeps the status of an earlier call that its caller recovered from, such as an
  // allocation that succeeded on a second try. Reading it clears it.
  static_cast<void>(aclrtGetLastError(ACL_RT_THREAD_LEVEL));
  launch();
  check(aclrtGetLastError(ACL_RT_THREAD_LEVEL), "launching the kernel", kernel);
}

}  // namespace lowp::ascend
