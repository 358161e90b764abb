// The runtime calls that the host code makes, answered by the model.
#pragma once

#include <cstdint>

using aclError = int;
constexpr aclError ACL_SUCCESS = 0;

enum aclrtDevAttr { ACL_DEV_ATTR_CUBE_CORE_NUM, ACL_DEV_ATTR_VECTOR_CORE_NUM };
enum aclrtLastErrLevel { ACL_RT_THREAD_LEVEL };

aclError aclrtGetDevice(int32_t* device);
aclError aclrtGetDeviceInfo(uint32_t device, aclrtDevAttr attribute, int64_t* value);
aclError aclrtGetLastError(aclrtLastErrLevel level);
const char* aclGetRecentErrMsg();
