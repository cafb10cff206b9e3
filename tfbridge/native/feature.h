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

// Calls visit(is_sequence, key, value) for each feature, and each feature list if asked.
template <class Visit>
bool each_entry(Span record, bool with_sequences, Visit&& visit) {
  for (Wire wire(record); !wire.done();) {
    uint64_t tag, number;
    Span entries;
    if (!wire.field(tag, number, entries)) return false;
    const bool sequence = with_sequences && tag == delimited_tag(2);
    if (tag != delimited_tag(1) && !sequence) continue;
    const bool intact = each_item(entries, [&](Span entry) {
      Wire parts(entry);
      Span key, value;
      const bool whole =
          parts.accept(delimited_tag(1))
              ? parts.delimited(key) && parts.accept(delimited_tag(2)) && parts.delimited(value)
              : parts.accept(delimited_tag(2)) && parts.delimited(value) &&
                    parts.accept(delimited_tag(1)) && parts.delimited(key);
      return whole && parts.done() && visit(sequence, key, value);
    });
    if (!intact) return false;
  }
  return true;
}

// The number of values in a list, or -1 if it is malformed.
int64_t count_values(const List& list);

// Writes a numeric list as float32 or int64; false unless it holds exactly `count` values.
bool decode_numbers(const List& list, uint8_t* out, size_t count);

constexpr size_t item_size(Kind kind) { return kind == Kind::kInt ? 8 : 4; }

}  // namespace tfbridge
