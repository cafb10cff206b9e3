// A bounds-checked reader of the protobuf wire format.
#pragma once

#include "base.h"

namespace tfbridge {

constexpr uint8_t varint_tag(int field) { return static_cast<uint8_t>(field << 3); }
constexpr uint8_t delimited_tag(int field) { return static_cast<uint8_t>(field << 3 | 2); }
constexpr uint8_t fixed32_tag(int field) { return static_cast<uint8_t>(field << 3 | 5); }

// Every method returns false if the input does not hold what it asks for.
class Wire {
 public:
  explicit Wire(Span bytes) : at_(bytes.data), end_(bytes.end()) {}

  bool done() const { return at_ == end_; }

  Span rest() const { return {at_, static_cast<size_t>(end_ - at_)}; }

  // Consumes a one-byte tag if it comes next.
  bool accept(uint8_t tag) {
    if (done() || *at_ != tag) return false;
    ++at_;
    return true;
  }

  bool varint(uint64_t& value) {
    if (!done() && *at_ < 128) {
      value = *at_++;
      return true;
    }
    value = 0;
    for (int shift = 0; shift < 70 && !done(); shift += 7) {
      const uint8_t byte = *at_++;
      value |= static_cast<uint64_t>(byte & 127) << shift;
      if (byte < 128) return true;
    }
    return false;
  }

  bool fixed(uint64_t size, Span& value) {
    if (size > static_cast<uint64_t>(end_ - at_)) return false;
    value = {at_, size};
    at_ += size;
    return true;
  }

  bool delimited(Span& value) {
    uint64_t size;
    return varint(size) && fixed(size, value);
  }

  // Reads any field: a varint lands in `number`, the rest in `bytes`.
  bool field(uint64_t& tag, uint64_t& number, Span& bytes) {
    if (!varint(tag) || tag < 8) return false;
    switch (tag & 7) {
      case 0:
        return varint(number);
      case 1:
        return fixed(8, bytes);
      case 2:
        return delimited(bytes);
      case 5:
        return fixed(4, bytes);
      default:
        return false;
    }
  }

 private:
  const uint8_t* at_;
  const uint8_t* end_;
};

}  // namespace tfbridge
