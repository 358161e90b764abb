// Runs work on the host program's thread pool.
#pragma once

#include <cstdint>
#include <functional>

namespace lowp {

// The shapes of torch_parallel_for and torch_get_num_threads in torch's stable C ABI. Borrowing
// them by address shares torch's threads without linking to torch or to OpenMP.
struct ThreadPool {
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain,
                          void (*body)(int64_t begin, int64_t end, void* context), void* context);
  int32_t (*get_num_threads)(uint32_t* count);
};

void set_thread_pool(ThreadPool pool);

// How many threads to use, when each should get at least `least` of `work`.
int64_t workers_for(double work, double least);

// Calls body(worker) for each worker in [0, workers), in IEEE's default floating-point mode.
void run_workers(int64_t workers, const std::function<void(int64_t)>& body);

}  // namespace lowp
