// A TFRecord frame: u64 length, u32 checksum of the length, payload, u32 checksum of the payload.
#pragma once

#include <vector>

#include "base.h"

namespace tfbridge {

constexpr size_t kHeaderBytes = 12;
constexpr size_t kFrameOverhead = 16;

// Appends where each frame ends, for every frame whose header lies in `block` from `start` on; the
// last may end beyond the block. Returns the problem that stopped the walk, or nullptr.
const char* find_frames(Span block, size_t start, uint64_t max_payload, std::vector<int64_t>& ends);

// The first place in `block` that holds an intact header, or -1.
int64_t next_header(Span block);

// Checks a whole frame's length and both checksums, and returns its payload.
Span checked_payload(Span frame, int64_t row);

void write_frame(Span payload, uint8_t* out);

}  // namespace tfbridge
