// Reads many byte ranges of many files in one call. It uses pread, not mmap, so that a file cut
// short is an error and not a signal.
#pragma once

#include <string>
#include <vector>

#include "base.h"

namespace tfbridge {

struct File {
  std::string path;
  int descriptor = -1;  // the caller's to close; without one, each call opens the file
  int64_t size = 0, modified_ns = 0;
};

struct Range {
  int64_t file, start, size;
  uint8_t* out;
  int64_t row;
};

// Throws Fault: "short", "changed", or "errno" with the number in `found`. `check`, if given,
// sees each range while it is still in the processor's cache.
void read_ranges(const std::vector<File>& files, std::vector<Range> ranges,
                 void (*check)(const Range&));

}  // namespace tfbridge
