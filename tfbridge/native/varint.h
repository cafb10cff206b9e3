// Packed runs of int64 varints.
#pragma once

#include <string>

#include "base.h"

namespace tfbridge {

// The number of values in a run, or -1 if the last is cut short.
int64_t count_varints(Span run);

// Fills `out`; false unless the run holds exactly `count` well-formed values.
bool decode_varints(Span run, int64_t* out, size_t count);

void append_varint(uint64_t value, std::string& out);

}  // namespace tfbridge
