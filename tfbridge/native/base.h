// What every kernel shares. Kernels know nothing of Python; the bind_*.cpp files connect them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the kernels assume little-endian");

namespace tfbridge {

struct Span {
  const uint8_t* data = nullptr;
  size_t size = 0;

  const uint8_t* end() const { return data + size; }
};

// Bad data in one row of a batch. Python turns `problem` into a message.
struct Fault {
  int64_t row;
  const char* problem;
  int64_t column = -1;
  int64_t found = 0;
  int64_t step = -1;
};

template <class T>
T load(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// TFBRIDGE_PORTABLE=1 turns off every CPU-specific kernel.
inline bool portable_only() {
  static const char* const setting = std::getenv("TFBRIDGE_PORTABLE");
  static const bool portable = setting && std::strcmp(setting, "1") == 0;
  return portable;
}

#if defined(__x86_64__)
#define TFBRIDGE_AVX2 __attribute__((target("avx2,popcnt")))

inline bool has_avx2() {
  static const bool found = !portable_only() && __builtin_cpu_supports("avx2");
  return found;
}

template <class Loop>
TFBRIDGE_AVX2 __attribute__((flatten)) void with_avx2(Loop&& loop) {
  loop();
}
#else
inline bool has_avx2() { return false; }
#endif

// Runs a plain loop, compiled for the widest vectors that this CPU has.
template <class Loop>
void vectorized(Loop&& loop) {
#if defined(__x86_64__)
  if (has_avx2()) return with_avx2(loop);
#endif
  loop();
}

}  // namespace tfbridge
