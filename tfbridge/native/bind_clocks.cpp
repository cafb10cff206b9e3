// What Python cannot measure of its own threads.
#include <fcntl.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <ctime>
#include <thread>

#include "bind.h"

namespace tfbridge {
namespace {

double seconds_of(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return now.tv_sec + now.tv_nsec / 1e9;
}

// On a core or waiting for one, so that a busy machine does not pass for a slow disk.
double runnable_seconds() {
  WithoutGil released;  // asking the scheduler makes it likely to switch threads
  const double running = seconds_of(CLOCK_THREAD_CPUTIME_ID);
  char text[96] = {};
  double waiting = 0;
  if (const int file = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC); file >= 0) {
    if (read(file, text, sizeof text - 1) > 0) std::sscanf(text, "%*s %lf", &waiting);
    close(file);
  }
  return running + waiting / 1e9;
}

// Whether another thread has it a moment from now. A free one is taken in under a microsecond.
bool is_gil_held() {
  using namespace std::chrono;
  GilRelease released(true);
  // On a busy machine a waiter needs a core first, so give the others time to have run.
  const auto others = [] {
    return seconds_of(CLOCK_PROCESS_CPUTIME_ID) - seconds_of(CLOCK_THREAD_CPUTIME_ID);
  };
  const auto deadline = steady_clock::now() + milliseconds(10);
  const double enough = others() + 1e-3;
  while (others() < enough && steady_clock::now() < deadline) {
    std::this_thread::sleep_for(microseconds(500));
  }
  const auto asked = steady_clock::now();
  released.end();
  return steady_clock::now() - asked > microseconds(10);
}

}  // namespace

void bind_clocks(nb::module_& module) {
  module.def("runnable_seconds", runnable_seconds);
  module.def("is_gil_held", is_gil_held);
}

}  // namespace tfbridge
