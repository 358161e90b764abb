#include "cpu/threads.h"

#include <algorithm>
#include <cfenv>
#include <exception>
#include <mutex>
#include <stdexcept>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace lowp {
namespace {

ThreadPool thread_pool = {};

// torch.set_flush_denormal would otherwise change codes, and only on the threads it has reached.
class DefaultFloatMode {
#ifdef __x86_64__
  static constexpr unsigned kDefault = 0x1F80;
  const unsigned saved_ = _mm_getcsr();

 public:
  DefaultFloatMode() { _mm_setcsr(kDefault); }
  ~DefaultFloatMode() { _mm_setcsr(saved_); }
#else
  std::fenv_t saved_;

 public:
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }
#endif
};

struct Job {
  const std::function<void(int64_t)>& body;
  std::mutex mutex = {};
  std::exception_ptr failure = {};
};

// No exception may cross the pool's C interface.
void run_range(int64_t begin, int64_t end, void* context) {
  Job& job = *static_cast<Job*>(context);
  const DefaultFloatMode mode;
  try {
    for (int64_t worker = begin; worker < end; ++worker) job.body(worker);
  } catch (...) {
    const std::lock_guard<std::mutex> lock(job.mutex);
    job.failure = std::current_exception();
  }
#ifdef __x86_64__
  _mm_sfence();  // stores that went past the cache are not ordered like the rest
#endif
}

void check(int32_t status) {
  if (status != 0) throw std::runtime_error("torch's thread pool reported an error");
}

}  // namespace

void set_thread_pool(ThreadPool pool) { thread_pool = pool; }

int64_t workers_for(double work, double least) {
  if (work < 2 * least || !thread_pool.get_num_threads) return 1;
  uint32_t threads = 1;
  check(thread_pool.get_num_threads(&threads));
  return int64_t(std::min<double>(threads, work / least));
}

void run_workers(int64_t workers, const std::function<void(int64_t)>& body) {
  Job job = {body};
  if (workers > 1) {
    check(thread_pool.parallel_for(0, workers, 1, run_range, &job));
  } else {
    run_range(0, workers, &job);
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace lowp
