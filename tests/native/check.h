// What the checks and the fuzzers share.
#pragma once

#include <cstdio>
#include <string>
#include <string_view>

#include "base.h"

#define CHECK(condition) \
  ((condition) ? void() : tfbridge::check_failed(__FILE__, __LINE__, #condition))

namespace tfbridge {

[[noreturn]] inline void check_failed(const char* file, int line, const char* condition) {
  std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, condition);
  std::abort();
}

using Bytes = std::string;
using View = std::string_view;

inline View view(Span span) { return {reinterpret_cast<const char*>(span.data), span.size}; }

template <class T>
Bytes bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// SplitMix64. Unlike the standard distributions, it draws the same inputs everywhere.
class Draws {
 public:
  uint64_t word() {
    uint64_t value = state_ += 0x9E3779B97F4A7C15u;
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9u;
    value = (value ^ value >> 27) * 0x94D049BB133111EBu;
    return value ^ value >> 31;
  }
  int64_t below(uint64_t limit) { return static_cast<int64_t>(word() % limit); }
  bool one_in(uint64_t chances) { return below(chances) == 0; }
  Bytes bytes(size_t size) {
    Bytes made((size + 7) / 8 * 8, 0);
    for (size_t at = 0; at < size; at += 8) {
      const uint64_t value = word();
      std::memcpy(&made[at], &value, 8);
    }
    made.resize(size);
    return made;
  }

 private:
  uint64_t state_ = 0;
};

}  // namespace tfbridge
