// Reads boxes out of row-major arrays that lie in files, whole or in chunks.
#pragma once

#include <vector>

#include "files.h"

namespace tfbridge {

constexpr size_t kMaxRank = 32;  // as in HDF5

// Where an array lies. Chunks at an edge are stored whole, and a contiguous array is one chunk.
struct StoredArray {
  size_t rank;
  int64_t item_bytes;
  const int64_t *shape, *chunk_shape;
  const int64_t* chunks;  // the offset and size of each, in row-major order
};

struct Box {
  int64_t file, row;
  const int64_t *start, *size;
  uint8_t* out;  // row-major
};

// What lies in one run is added to `ranges`. The rest is read now, with the short gaps inside it,
// and may throw as `read_ranges` does.
void read_box(const std::vector<File>& files, const StoredArray& array, const Box& box,
              std::vector<Range>& ranges);

}  // namespace tfbridge
