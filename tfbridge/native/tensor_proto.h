// The TensorProto that tf.io.serialize_tensor writes.
#pragma once

#include <vector>

#include "wire.h"

namespace tfbridge {

struct TensorProto {
  uint64_t dtype = 0;
  std::vector<int64_t> shape;
  Span content;
};

inline bool parse_tensor_shape(Span message, std::vector<int64_t>& shape) {
  for (Wire wire(message); !wire.done();) {
    uint64_t tag, number = 0, size = 0;
    Span axis, ignored;
    if (!wire.field(tag, number, axis)) return false;
    if (tag == varint_tag(3) && number) return false;  // unknown rank
    if (tag != delimited_tag(2)) continue;
    for (Wire parts(axis); !parts.done();) {
      if (!parts.field(tag, number, ignored)) return false;
      if (tag == varint_tag(1)) size = number;
    }
    if (size > INT64_MAX) return false;
    shape.push_back(static_cast<int64_t>(size));
  }
  return true;
}

inline bool parse_tensor(Span message, TensorProto& tensor) {
  tensor.dtype = 0;
  tensor.shape.clear();
  tensor.content = {};
  for (Wire wire(message); !wire.done();) {
    uint64_t tag, number = 0;
    Span bytes;
    if (!wire.field(tag, number, bytes)) return false;
    if (tag == varint_tag(1)) tensor.dtype = number;
    if (tag == delimited_tag(2) && !parse_tensor_shape(bytes, tensor.shape)) return false;
    if (tag == delimited_tag(4)) tensor.content = bytes;
  }
  return tensor.dtype != 0;
}

}  // namespace tfbridge
