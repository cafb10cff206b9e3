// Moves rows of many columns at once.
#pragma once

#include <vector>

#include "base.h"

namespace tfbridge {

// A column whose rows are `width` bytes each, end to end.
struct Dense {
  uint8_t* data;
  size_t width;
};

// From this size on, an array has left the cache before anyone reads it.
constexpr size_t kStreamedBytes = 1 << 21;
constexpr size_t kLeastStreamedRow = 512;

// Copies without first reading what is overwritten, which halves the traffic to memory. Other
// threads see the copies once this has ended.
struct Streaming {
  ~Streaming();
  void copy(Span from, uint8_t* to) const;
};

// Row i of `from` goes to row `rows[i]` of `to`.
void scatter_rows(Dense from, Dense to, const std::vector<int64_t>& rows);

// Record i starts with row i of each column, one after another.
void write_rows(const std::vector<Dense>& columns, const std::vector<uint8_t*>& records);
void read_rows(const std::vector<Span>& records, const std::vector<Dense>& columns);

}  // namespace tfbridge
