// Valid inputs for the functions of agree.h.
#pragma once

#include "cases.h"

namespace tfbridge {

// Up to `widest` bits, in mixed widths.
inline uint64_t sample_number(Draws& draws, int64_t widest) {
  const uint64_t word = draws.word();
  return word >> (63 - draws.below(widest));
}

inline Bytes sample_varints(Draws& draws, int64_t count) {
  constexpr int kWidths[] = {7, 14, 28, 29, 64};
  const int widest = kWidths[draws.below(5)];
  Bytes run;
  while (count--) run += plain::varint(sample_number(draws, widest));
  return run;
}

inline Bytes sample_file(Draws& draws) {
  Bytes input(1, static_cast<char>(draws.below(4)));
  for (int64_t left = 1 + draws.below(4); left; --left) {
    input += plain::frame(draws.bytes(sample_number(draws, 12)));
  }
  return input;
}

inline Bytes sample_feature(Draws& draws, const Column& column) {
  if ((column.variable || column.fallback) && draws.one_in(6)) return "";
  const int64_t count = column.count * (column.variable ? draws.below(4) : 1);
  Bytes list;
  if (column.kind != Kind::kBytes && !draws.one_in(4)) {
    const bool integers = column.kind == Kind::kInt;
    list = plain::delimited(1, integers ? sample_varints(draws, count) : draws.bytes(4 * count));
  } else {
    for (int64_t i = 0; i < count; ++i) {
      if (column.kind == Kind::kBytes) list += plain::delimited(1, draws.bytes(draws.below(6)));
      if (column.kind == Kind::kFloat) list += "\x0d" + draws.bytes(4);
      if (column.kind == Kind::kInt) list += "\x08" + sample_varints(draws, 1);
    }
  }
  return plain::delimited(static_cast<int>(column.kind), list);
}

inline Bytes sample_record(Draws& draws, const std::vector<Column>& columns, bool closed) {
  Bytes maps[2];
  for (const Column& column : columns) {
    if ((column.variable || column.fallback) && draws.one_in(6)) continue;
    Bytes value = column.sequence ? "" : sample_feature(draws, column);
    for (int64_t steps = column.sequence ? draws.below(4) : 0; steps; --steps) {
      value += plain::delimited(1, sample_feature(draws, column));
    }
    const Bytes key = plain::delimited(1, column.key), rest = plain::delimited(2, value);
    const Bytes entry = plain::delimited(1, draws.one_in(8) ? rest + key : key + rest);
    Bytes& map = maps[column.sequence];
    map.insert(draws.one_in(4) ? 0 : map.size(), entry);
  }
  if (!closed && draws.one_in(2)) {
    const Bytes key = plain::delimited(1, "observation/2/position");
    maps[0] += plain::delimited(1, key + plain::delimited(2, "unread"));
  }
  return plain::delimited(1, maps[0]) + (maps[1].empty() ? "" : plain::delimited(2, maps[1]));
}

inline Bytes sample_batch(Draws& draws, bool sequences) {
  const uint8_t options = draws.one_in(4) ? draws.below(8) : draws.below(256);
  Bytes input = bytes_of(options) + draws.bytes(2 * column_count(options));
  View declaration = View(input).substr(1);
  const std::vector<Column> columns = take_columns(declaration, column_count(options), sequences);
  for (int64_t left = draws.below(4);; --left, input += kSeparator) {
    input += sample_record(draws, columns, is_closed(options));
    if (!left) return input;
  }
}

}  // namespace tfbridge
