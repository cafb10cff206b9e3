// Checksums, varints and frames as their definitions give them. No code is shared with the kernels.
#pragma once

#include <optional>

#include "check.h"

namespace tfbridge::plain {

inline uint32_t crc32c(View bytes) {
  uint32_t crc = ~0u;
  for (const uint8_t byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0x82F63B78u;
  }
  return ~crc;
}

inline Bytes checksum(View bytes) {
  const uint32_t crc = crc32c(bytes);
  return bytes_of<uint32_t>((crc >> 15 | crc << 17) + 0xA282EAD8u);
}

inline Bytes frame(View payload) {
  const Bytes length = bytes_of<uint64_t>(payload.size());
  return length + checksum(length) + Bytes(payload) + checksum(payload);
}

inline Bytes varint(uint64_t value) {
  const Bytes low(1, static_cast<char>(value % 128 + (value < 128 ? 0 : 128)));
  return value < 128 ? low : low + varint(value / 128);
}

inline Bytes delimited(int field, View body) {
  return varint(8 * field + 2) + varint(body.size()) + Bytes(body);
}

// Each `take` removes what it returns from the front of `rest`.
inline std::optional<uint64_t> take_varint(View& rest) {
  uint64_t value = 0;
  for (size_t i = 0; i < 10 && i < rest.size(); ++i) {
    value |= uint64_t{rest[i] & 127u} << 7 * i;
    if (rest[i] & 128) continue;
    rest.remove_prefix(i + 1);
    return value;
  }
  return {};
}

inline std::optional<View> take(View& rest, std::optional<uint64_t> size) {
  if (!size || *size > rest.size()) return {};
  const View taken = rest.substr(0, *size);
  rest.remove_prefix(*size);
  return taken;
}

inline bool take_tag(View& rest, char tag) {
  return !rest.empty() && rest[0] == tag && take(rest, 1);
}

inline std::optional<View> take_delimited(View& rest, int field) {
  if (!take_tag(rest, static_cast<char>(8 * field + 2))) return {};
  return take(rest, take_varint(rest));
}

// A packed run as int64 bytes.
inline std::optional<Bytes> varints(View run) {
  Bytes values;
  while (!run.empty()) {
    const auto value = take_varint(run);
    if (!value) return {};
    values += bytes_of(*value);
  }
  return values;
}

}  // namespace tfbridge::plain
