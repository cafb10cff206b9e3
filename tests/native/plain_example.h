// An Example parser without shortcuts: no hashing, no guesses, no special layouts.
#pragma once

#include "example.h"
#include "plain.h"

namespace tfbridge::plain {

// One column's values. Numbers are their bytes, and strings are each framed as a field.
struct Values {
  Bytes bytes;
  std::vector<int64_t> value_offsets{0}, cell_offsets{0};
};

// Returns the number of values appended, or -1.
inline int64_t append_list(Kind kind, View list, Bytes& out) {
  if (kind != Kind::kBytes && !list.empty() && list[0] == 10) {
    const auto run = take_delimited(list, 1);
    if (!run) return -1;
    const auto values = kind == Kind::kInt ? varints(*run) : Bytes(*run);
    const size_t size = kind == Kind::kInt ? 8 : 4;
    if (!values || values->size() % size) return -1;
    out += *values;
    return values->size() / size;
  }
  int64_t count = 0;
  for (; !list.empty(); ++count) {
    if (kind == Kind::kBytes) {
      const auto value = take_delimited(list, 1);
      if (!value) return -1;
      out += delimited(1, *value);
    } else if (kind == Kind::kInt) {
      const auto value = take_tag(list, 8) ? take_varint(list) : std::nullopt;
      if (!value) return -1;
      out += bytes_of(*value);
    } else {
      const auto value = take_tag(list, 13) ? take(list, 4) : std::nullopt;
      if (!value) return -1;
      out += *value;
    }
  }
  return count;
}

inline bool append_cell(const Column& column, View feature, Values& values) {
  if (feature.empty() && column.fallback) feature = *column.fallback;
  int64_t count = 0;
  if (!feature.empty()) {
    const auto list = take_delimited(feature, static_cast<int>(column.kind));
    count = list ? append_list(column.kind, *list, values.bytes) : -1;
  }
  values.value_offsets.push_back(values.value_offsets.back() + count);
  return count >= 0 && (column.variable ? count % column.count == 0 : count == column.count);
}

struct Entry {
  bool sequence;
  View key, value;
};

inline bool append_entries(View map, bool sequence, std::vector<Entry>& entries) {
  while (!map.empty()) {
    auto entry = take_delimited(map, 1);
    if (!entry || entry->empty()) return false;
    const bool key_first = entry->front() == 10;
    const auto first = take_delimited(*entry, key_first ? 1 : 2);
    const auto second = take_delimited(*entry, key_first ? 2 : 1);
    if (!first || !second || !entry->empty()) return false;
    entries.push_back({sequence, key_first ? *first : *second, key_first ? *second : *first});
  }
  return true;
}

inline bool split_record(View record, bool with_sequences, std::vector<Entry>& entries) {
  while (!record.empty()) {
    const uint64_t tag = take_varint(record).value_or(0), type = tag % 8;
    std::optional<View> body;
    if (type == 0 && take_varint(record)) body = View();
    if (type == 1 || type == 5) body = take(record, type == 1 ? 8 : 4);
    if (type == 2) body = take(record, take_varint(record));
    if (tag < 8 || !body) return false;
    const bool wanted = tag == 10 || (tag == 18 && with_sequences);
    if (wanted && !append_entries(*body, tag == 18, entries)) return false;
  }
  return true;
}

// Appends one record to each column's values; false if it must be refused.
inline bool append_record(const std::vector<Column>& columns, bool closed, View record,
                          std::vector<Values>& values) {
  bool with_sequences = closed;
  for (const Column& column : columns) with_sequences |= column.sequence;
  std::vector<Entry> entries;
  if (!split_record(record, with_sequences, entries)) return false;
  size_t known = 0;
  for (size_t c = 0; c < columns.size(); ++c) {
    const Column& column = columns[c];
    const bool fixed = !column.sequence && !column.variable;
    std::optional<View> found;
    for (const Entry& entry : entries) {
      if (entry.sequence != column.sequence || entry.key != column.key) continue;
      ++known;
      if (!fixed || !entry.value.empty()) found = entry.value;
    }
    View rest = found.value_or(View());
    if (!column.sequence && !append_cell(column, rest, values[c])) return false;
    if (column.sequence && !found && !column.variable && !column.fallback) return false;
    while (column.sequence && !rest.empty()) {
      const auto step = take_delimited(rest, 1);
      if (!step || !append_cell(column, *step, values[c])) return false;
    }
    values[c].cell_offsets.push_back(values[c].value_offsets.size() - 1);
  }
  return !closed || known == entries.size();
}

}  // namespace tfbridge::plain
