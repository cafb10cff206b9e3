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

// On a core or waiting for one, so that a busy machine does not pass for a slow disk.
double runnable_seconds() {
  WithoutGil released;  // asking the scheduler makes it likely to switch threads
  timespec running{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &running);
  char text[96] = {};
  double waiting = 0;
  if (const int file = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC); file >= 0) {
    if (read(file, text, sizeof text - 1) > 0) std::sscanf(text, "%*s %lf", &waiting);
    close(file);
  }
  return running.tv_sec + (running.tv_nsec + waiting) / 1e9;
}

// Whether another thread has it a moment from now. A free one is taken in under a microsecond.
bool is_gil_held() {
  using namespace std::chrono;
  GilRelease released(true);
  std::this_thread::sleep_for(milliseconds(2));  // a waiter may need a core first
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
