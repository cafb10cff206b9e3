#include "writing.h"

#include <algorithm>

#include "framing.h"

namespace tfbridge {
namespace {

size_t varint_size(uint64_t value) { return (70 - __builtin_clzll(value | 1)) / 7; }
size_t delimited_size(size_t content) { return 1 + varint_size(content) + content; }

// Writes into memory that is known to be large enough.
struct Pen {
  uint8_t* at;

  void varint(uint64_t value) {
    for (; value >= 128; value >>= 7) *at++ = static_cast<uint8_t>(value | 128);
    *at++ = static_cast<uint8_t>(value);
  }
  void field(int number, size_t content) {
    *at++ = delimited_tag(number);
    varint(content);
  }
  void bytes(Span span) {
    if (span.size) std::memcpy(at, span.data, span.size);
    at += span.size;
  }
};

// The sizes of one entry's messages, from the innermost out.
struct Sizes {
  size_t values = 0, list, feature, entry;

  Sizes(const WrittenColumn& column, size_t row) {
    const int64_t first = column.offsets[row], last = column.offsets[row + 1];
    if (column.kind == Kind::kFloat) values = 4 * (last - first);
    for (int64_t at = first; at < last && column.kind != Kind::kFloat; ++at) {
      values += column.kind == Kind::kInt     ? varint_size(load<uint64_t>(column.numbers + 8 * at))
                : column.kind == Kind::kBytes ? delimited_size(column.strings[at].size)
                                              : column.strings[at].size;
    }
    list = column.numbers && values ? delimited_size(values) : values;
    feature = column.kind == Kind::kNone ? list : delimited_size(list);
    entry = delimited_size(column.key.size) + delimited_size(feature);
  }
};

Pen with_entry(const WrittenColumn& column, size_t row, const Sizes& sizes, Pen pen) {
  const int64_t first = column.offsets[row], last = column.offsets[row + 1];
  pen.field(1, sizes.entry);
  pen.field(1, column.key.size);
  pen.bytes(column.key);
  pen.field(2, sizes.feature);
  if (column.kind != Kind::kNone) pen.field(static_cast<int>(column.kind), sizes.list);
  if (column.numbers && sizes.values) pen.field(1, sizes.values);
  if (column.kind == Kind::kFloat) {
    pen.bytes({column.numbers + 4 * first, sizes.values});
  } else if (column.kind == Kind::kInt) {
    for (int64_t at = first; at < last; ++at) pen.varint(load<uint64_t>(column.numbers + 8 * at));
  } else {
    for (int64_t at = first; at < last; ++at) {
      if (column.kind == Kind::kBytes) pen.field(1, column.strings[at].size);
      pen.bytes(column.strings[at]);
    }
  }
  return pen;
}

}  // namespace

void write_examples(const std::vector<WrittenColumn>& columns, size_t rows, std::string& out,
                    std::vector<int64_t>& ends) {
  std::vector<uint8_t> payload;
  std::vector<Sizes> sizes;
  for (size_t row = 0; row < rows; ++row) {
    size_t features = 0, spare = 0;
    sizes.clear();
    for (const auto& column : columns) {
      features += delimited_size(sizes.emplace_back(column, row).entry);
      if (column.kind == Kind::kInt) spare += 9 * sizes.back().values;
    }
    // With room for integers that another thread changes after they were measured.
    const size_t size = delimited_size(features), start = out.size();
    if (payload.size() < size + spare) payload.resize(size + spare);
    Pen pen{payload.data()};
    pen.field(1, features);
    for (size_t c = 0; c < columns.size(); ++c) pen = with_entry(columns[c], row, sizes[c], pen);
    if (!row) out.reserve(std::min<size_t>(2 * rows * (size + kFrameOverhead), 1 << 20));
    out.resize(start + size + kFrameOverhead);
    write_frame({payload.data(), size}, reinterpret_cast<uint8_t*>(out.data()) + start);
    ends.push_back(static_cast<int64_t>(out.size()));
  }
}

}  // namespace tfbridge
