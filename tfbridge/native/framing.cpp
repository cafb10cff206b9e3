#include "framing.h"

#include "crc32c.h"

namespace tfbridge {
namespace {

uint32_t checksum(Span bytes) {
  const uint32_t crc = crc32c(bytes);
  return ((crc >> 15) | (crc << 17)) + 0xA282EAD8u;
}

bool header_is_intact(const uint8_t* header) {
  return checksum({header, 8}) == load<uint32_t>(header + 8);
}

}  // namespace

const char* find_frames(Span block, size_t start, uint64_t max_payload,
                        std::vector<int64_t>& ends) {
  for (size_t at = start; at + kHeaderBytes <= block.size;) {
    if (!header_is_intact(block.data + at)) return "header";
    const uint64_t length = load<uint64_t>(block.data + at);
    if (length > max_payload) return "oversize";
    at += length + kFrameOverhead;
    ends.push_back(static_cast<int64_t>(at));
  }
  return nullptr;
}

int64_t next_header(Span block) {
  for (size_t at = 0; at + kHeaderBytes <= block.size; ++at) {
    const bool plausible = load<uint64_t>(block.data + at) <= INT32_MAX;
    if (plausible && header_is_intact(block.data + at)) return static_cast<int64_t>(at);
  }
  return -1;
}

Span checked_payload(Span frame, int64_t row) {
  if (frame.size < kFrameOverhead || !header_is_intact(frame.data)) throw Fault{row, "header"};
  const Span payload{frame.data + kHeaderBytes, frame.size - kFrameOverhead};
  if (load<uint64_t>(frame.data) != payload.size) throw Fault{row, "length"};
  if (checksum(payload) != load<uint32_t>(payload.end())) throw Fault{row, "payload"};
  return payload;
}

void write_frame(Span payload, uint8_t* out) {
  const uint64_t length = payload.size;
  std::memcpy(out, &length, 8);
  const uint32_t sums[] = {checksum({out, 8}), checksum(payload)};
  std::memcpy(out + 8, &sums[0], 4);
  if (length) std::memcpy(out + kHeaderBytes, payload.data, length);
  std::memcpy(out + kHeaderBytes + length, &sums[1], 4);
}

}  // namespace tfbridge
