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

// Starts loading bytes that are needed next. The hardware takes over on longer runs.
inline void prefetch(Span bytes) {
  for (size_t at = 0; at < bytes.size && at < 4096; at += 64) __builtin_prefetch(bytes.data + at);
}

// TFBRIDGE_PORTABLE=1 turns off every CPU-specific kernel and our own reading of JPEG's Huffman
// codes; =avx2 turns off only the kernels for AVX-512.
inline bool portable_setting_is(const char* value) {
  const char* const setting = std::getenv("TFBRIDGE_PORTABLE");
  return setting && std::strcmp(setting, value) == 0;
}

inline bool portable_only() {
  static const bool is_set = portable_setting_is("1");
  return is_set;
}

#if defined(__x86_64__)
#define TFBRIDGE_AVX2 __attribute__((target("avx2,popcnt")))
#define TFBRIDGE_AVX512                                                          \
  __attribute__((                                                                \
      target("avx512f,avx512bw,avx512vl,avx512vbmi,avx512vbmi2,vpclmulqdq,bmi2," \
             "popcnt")))

inline bool has_avx2() {
  static const bool found = !portable_only() && __builtin_cpu_supports("avx2");
  return found;
}

// Ice Lake, Zen 4 and later. Earlier processors slow down when they run AVX-512.
inline bool has_avx512() {
  static const bool found =
      has_avx2() && !portable_setting_is("avx2") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vbmi") &&
      __builtin_cpu_supports("avx512vbmi2") && __builtin_cpu_supports("vpclmulqdq");
  return found;
}

template <class Loop>
TFBRIDGE_AVX2 __attribute__((flatten)) void with_avx2(Loop&& loop) {
  loop();
}
#else
inline bool has_avx2() { return false; }
inline bool has_avx512() { return false; }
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
