// The calls into ACL. Each throws std::runtime_error with ACL's status and message if it fails.
#pragma once

#include <cstdint>
#include <functional>

namespace lowp::ascend {

// Of the calling thread's current device.
int64_t vector_cores();
int64_t cube_cores();

// A launch returns nothing, and leaves its status with the thread.
void checked_launch(const char* kernel, const std::function<void()>& launch);

}  // namespace lowp::ascend
