// Each function takes any bytes, gives them to a kernel and to its plain reference, and aborts if
// the two disagree. The checks feed them samples, and the fuzzers search for more.
#pragma once

#include "check.h"

namespace tfbridge {

void crc_agrees(View bytes);
void varints_agree(View run);

// The first byte says which checksums to repair, and the rest is a file. Returns the number of
// intact records.
size_t framing_agrees(View input);

// The input is a declaration and a batch of records, laid out as in cases.h. Returns whether the
// batch was accepted.
bool examples_agree(View input, bool sequences);

}  // namespace tfbridge
