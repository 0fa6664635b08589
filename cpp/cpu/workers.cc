#include "cpu/workers.h"

#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

namespace jaxkern {
namespace {

// The state that one Run shares with its threads. A thread may start after Run has returned, so
// each holds a reference count. Such a thread finds no task left, and never calls `task`.
struct Job {
  Job(int64_t count, const std::function<void(int64_t)>& task) : count(count), task(task) {}

  void TakeTasks() {
    for (int64_t index = next++; index < count; index = next++) {
      try {
        task(index);
      } catch (...) {
        std::call_once(failed, [&] { failure = std::current_exception(); });
      }
      ++finished;
    }
  }

  const int64_t count;
  const std::function<void(int64_t)>& task;
  std::atomic<int64_t> next = 0;
  std::atomic<int64_t> finished = 0;
  std::once_flag failed;
  std::exception_ptr failure;
};

}  // namespace

void Workers::Run(int64_t count, const std::function<void(int64_t)>& task) const {
  if (count == 1) return task(0);
  const auto job = std::make_shared<Job>(count, task);
  for (int64_t thread = 1; thread < std::min(count, threads_); ++thread) {
    schedule_([job] { job->TakeTasks(); });
  }
  job->TakeTasks();
  while (job->finished < count) std::this_thread::yield();
  if (job->failure) std::rethrow_exception(job->failure);
}

}  // namespace jaxkern
