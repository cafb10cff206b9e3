// How one string of bytes holds a declaration and a batch of Examples: a byte of options, two bytes
// for each column, then records with a separator between them.
#pragma once

#include "example.h"
#include "plain.h"

namespace tfbridge {

constexpr View kSeparator = "\xfe\xed\xfa\xce";

// One for each way that keys are compared. The last two differ only in the middle.
constexpr View kKeys[] = {"",
                          "a",
                          "abc",
                          "label",
                          "features",
                          "sixteen/bytes/xy",
                          "observation/0/position",
                          "observation/1/position"};

inline bool is_closed(uint8_t options) { return options >> 2 == 1; }
inline size_t column_count(uint8_t options) { return options % 4 + 1; }

inline Column column_of(uint8_t name, uint8_t form, bool sequences) {
  constexpr int64_t kCounts[] = {1, 1, 1, 2, 3, 8, 17, 70};
  const int kind = form % 3 + 1;
  Column column{Bytes(kKeys[name % 8]), static_cast<Kind>(kind), sequences && name & 24,
                (name & 32) != 0,       kCounts[form / 3 % 8],   {}};
  if (name & 64) {
    const Bytes run((kind == 2 ? 4 : 1) * column.count, 7);
    Bytes list = kind == 1 ? "" : plain::delimited(1, run);
    for (int64_t i = 0; kind == 1 && i < column.count; ++i) list += plain::delimited(1, "none");
    column.fallback = plain::delimited(kind, list);
  }
  return column;
}

// Takes the declaration from the front of `input`, leaving out a key that it repeats.
inline std::vector<Column> take_columns(View& input, size_t count, bool sequences) {
  std::vector<Column> columns;
  for (; count && input.size() >= 2; --count, input.remove_prefix(2)) {
    Column column = column_of(input[0], input[1], sequences);
    bool repeated = false;
    for (const Column& other : columns) {
      repeated |= other.key == column.key && other.sequence == column.sequence;
    }
    if (!repeated) columns.push_back(std::move(column));
  }
  return columns;
}

}  // namespace tfbridge
