#include "agree.h"
#include "crc32c.h"
#include "framing.h"
#include "guarded.h"
#include "plain.h"

namespace tfbridge {
namespace {

constexpr uint64_t kLongest = INT32_MAX;

uint64_t length_at(View file, size_t at) {
  return load<uint64_t>(reinterpret_cast<const uint8_t*>(file.data()) + at);
}

bool header_at(View file, size_t at) {
  return file.substr(at + 8, 4) == plain::checksum(file.substr(at, 8));
}

// Without this, a mutation would hardly ever get past the first checksum.
void repair(Bytes& file, bool payloads) {
  for (size_t at = 0; at + 12 <= file.size();) {
    file.replace(at + 8, 4, plain::checksum(View(file).substr(at, 8)));
    const uint64_t length = length_at(file, at);
    if (length > kLongest || at + length + 16 > file.size()) return;
    if (payloads) {
      file.replace(at + 12 + length, 4, plain::checksum(View(file).substr(at + 12, length)));
    }
    at += length + 16;
  }
}

bool payload_agrees(View frame) {
  View problem;
  if (frame.size() < 16 || !header_at(frame, 0)) {
    problem = "header";
  } else if (length_at(frame, 0) != frame.size() - 16) {
    problem = "length";
  } else if (plain::frame(frame.substr(12, frame.size() - 16)) != frame) {
    problem = "payload";
  }
  const Guarded held(frame), written(frame.size());
  try {
    const Span payload = checked_payload(held.span(), 7);
    CHECK(problem.empty() && payload.data == held.data() + 12);
    write_frame(payload, written.data());
    CHECK(written.bytes() == frame);
  } catch (const Fault& fault) {
    CHECK(fault.problem == problem && fault.row == 7);
  }
  return problem.empty();
}

int64_t first_header(View file) {
  for (size_t at = 0; at + 12 <= file.size(); ++at) {
    if (length_at(file, at) <= kLongest && header_at(file, at)) return at;
  }
  return -1;
}

}  // namespace

void crc_agrees(View bytes) {
  const uint32_t expected = plain::crc32c(bytes);
  for (const Side side : {Side::kEnd, Side::kStart}) {
    CHECK(crc32c(Guarded(bytes, side).span()) == expected);
  }
}

size_t framing_agrees(View input) {
  if (input.empty()) return 0;
  Bytes file(input.substr(1));
  if (input[0] & 1) repair(file, input[0] & 2);
  crc_agrees(file);
  payload_agrees(file);

  std::vector<int64_t> expected, ends;
  View problem;
  size_t intact = 0;
  for (size_t at = 0; at + 12 <= file.size(); at = expected.back()) {
    const uint64_t length = length_at(file, at);
    problem = !header_at(file, at) ? "header" : length > kLongest ? "oversize" : "";
    if (!problem.empty()) break;
    intact += payload_agrees(View(file).substr(at, length + 16));
    expected.push_back(at + length + 16);
  }
  const char* const found = find_frames(Guarded(file).span(), 0, kLongest, ends);
  CHECK(ends == expected && problem == (found ? found : ""));

  const View later = View(file).substr(!file.empty());
  CHECK(next_header(Guarded(later).span()) == first_header(later));
  return intact;
}

}  // namespace tfbridge
