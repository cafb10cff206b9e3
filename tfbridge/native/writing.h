// Encodes columns as framed Examples, one for each row.
#pragma once

#include <string>
#include <vector>

#include "feature.h"

namespace tfbridge {

// Row i holds the values from offsets[i] up to offsets[i + 1].
struct WrittenColumn {
  Span key;
  Kind kind;  // with kNone, a row is one string, which is an encoded Feature
  const int64_t* offsets;
  const uint8_t* numbers;  // float32 or int64
  const Span* strings;
};

// Appends the frames to `out`, and where each ends to `ends`.
void write_examples(const std::vector<WrittenColumn>& columns, size_t rows, std::string& out,
                    std::vector<int64_t>& ends);

}  // namespace tfbridge
