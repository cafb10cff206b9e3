// The messages inside an Example, read as TensorFlow's own parser reads them.
#pragma once

#include "wire.h"

namespace tfbridge {

enum class Kind : uint8_t { kNone = 0, kBytes = 1, kFloat = 2, kInt = 3 };

// The values of one Feature, still encoded.
struct List {
  Span body;
  Kind kind = Kind::kNone;
  bool packed = false;
};

// As in TensorFlow, the first kind and the first packed run count, and what follows is ignored.
inline bool open_feature(Span feature, List& list) {
  list = {};
  if (feature.size == 0) return true;
  Wire wire(feature);
  const int field = feature.data[0] >> 3;
  if (field < 1 || field > 3 || !wire.accept(delimited_tag(field))) return false;
  list.kind = static_cast<Kind>(field);
  if (!wire.delimited(list.body)) return false;
  Wire values(list.body);
  list.packed = list.kind != Kind::kBytes && values.accept(delimited_tag(1));
  return !list.packed || values.delimited(list.body);
}

// Visits each message of a repeated field 1, which must be the only field.
template <class Visit>
bool each_item(Span message, Visit&& visit) {
  for (Wire wire(message); !wire.done();) {
    Span item;
    if (!wire.accept(delimited_tag(1)) || !wire.delimited(item) || !visit(item)) return false;
  }
  return true;
}

inline bool split_entry(Wire& wire, Span& key, Span& value) {
  Span entry;
  if (!wire.accept(delimited_tag(1)) || !wire.delimited(entry)) return false;
  Wire parts(entry);
  const auto part = [&](int field, Span& span) {
    return parts.accept(delimited_tag(field)) && parts.delimited(span);
  };
  const bool key_first = entry.size && entry.data[0] == delimited_tag(1);
  return (key_first ? part(1, key) && part(2, value) : part(2, value) && part(1, key)) &&
         parts.done();
}

// The same for the usual small entry, key first and every length one byte, with fewer branches.
inline bool split_small_entry(Wire& wire, Span& key, Span& value) {
  const Span rest = wire.rest();
  if (rest.size < 6) return false;
  const size_t size = rest.data[1], key_size = rest.data[3];
  if (((load<uint32_t>(rest.data) & 0x00ff80ff) != 0x000a000a) | (size + 2 > rest.size) |
      (key_size + 4 > size)) {
    return false;
  }
  key = {rest.data + 4, key_size};
  value = {key.end() + 2, size - key_size - 4};
  if (load<uint16_t>(key.end()) != (delimited_tag(2) | value.size << 8)) return false;
  wire = Wire({value.end(), rest.size - size - 2});
  return true;
}

// Calls visit(is_sequence, key, value) for each feature, and each feature list if asked.
template <class Visit>
bool each_entry(Span record, bool with_sequences, Visit&& visit) {
  for (Wire wire(record); !wire.done();) {
    uint64_t tag, number;
    Span entries;
    if (!wire.field(tag, number, entries)) return false;
    const bool sequence = with_sequences && tag == delimited_tag(2);
    if (tag != delimited_tag(1) && !sequence) continue;
    for (Wire map(entries); !map.done();) {
      Span key, value;
      if (!split_small_entry(map, key, value) && !split_entry(map, key, value)) return false;
      if (!visit(sequence, key, value)) return false;
    }
  }
  return true;
}

// The number of values in a list, or -1 if it is malformed.
int64_t count_values(const List& list);

// Writes a numeric list as float32 or int64; false unless it holds exactly `count` values.
bool decode_numbers(const List& list, uint8_t* out, size_t count);

constexpr size_t item_size(Kind kind) { return kind == Kind::kInt ? 8 : 4; }

}  // namespace tfbridge
