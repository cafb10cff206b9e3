// Short cuts for records that hold single values. Each declines whatever is not in its one layout.
#pragma once

#include <algorithm>
#include <vector>

#include "example.h"

namespace tfbridge {

inline bool decode_one_float(Span feature, uint8_t* out) {
  if (feature.size != 8 || load<uint32_t>(feature.data) != 0x040a0612) return false;
  std::memcpy(out, feature.data + 4, 4);
  return true;
}

// Up to 56 bits, without a branch on the length.
inline bool decode_one_int(Span feature, uint8_t* out) {
  const uint64_t length = feature.size - 4;
  if (length - 1 >= 8) return false;
  // The eight bytes may reach back into the entry around the feature, which is always that long.
  const int spare = 64 - 8 * static_cast<int>(length);
  const uint64_t word = load<uint64_t>(feature.end() - 8) >> spare;
  uint64_t value = (word & 0x007f007f007f007f) | (word >> 1 & 0x3f803f803f803f80);
  value = (value & 0x00003fff00003fff) | (value >> 2 & 0x0fffc0000fffc000);
  value = (value & 0x000000000fffffff) | (value >> 4 & 0x00fffffff0000000);
  std::memcpy(out, &value, 8);
  return (load<uint32_t>(feature.data) == 0x000a021a + length * 0x01000100) &
         ((word & 0x8080808080808080) == uint64_t{0x0080808080808080} >> spare);
}

// One short string, which is what categories mostly are.
inline bool decode_one_id(const Ids& ids, Span feature, uint8_t* out) {
  const uint32_t length = static_cast<uint32_t>(feature.size - 4);
  if (feature.size - 4 >= 126) return false;
  if (load<uint32_t>(feature.data) != 0x000a020a + length * 0x01000100) return false;
  const int64_t id = ids.of({feature.data + 4, length});
  std::memcpy(out, &id, 8);
  return id >= 0;
}

// The keys of one record, in their order. Most writers repeat that, so the next can be read in one
// pass, with no key looked up.
class Routine {
 public:
  void clear() { entries_.clear(); }

  // A key with no `column` is passed over. False if it is too long. It must outlive this.
  bool add(Span key, const Column* column, uint8_t* out) {
    if (key.size > kLongestKey) return false;
    uint8_t head[kLongestKey + 8] = {delimited_tag(1), 0, delimited_tag(1), uint8_t(key.size)};
    uint8_t mask[sizeof head] = {};
    std::copy(key.data, key.end(), head + 4);
    head[4 + key.size] = delimited_tag(2);
    std::fill_n(mask, 5 + key.size, 255);
    mask[1] = 128;  // the entry's size varies, but is one byte
    const size_t last = std::max<size_t>(key.size, 3) - 3;
    const Kind kind = column ? column->kind : Kind::kNone;
    entries_.push_back({{load<uint64_t>(head), load<uint64_t>(head + last)},
                        {load<uint64_t>(mask), load<uint64_t>(mask + last)},
                        last,
                        key,
                        kind,
                        kind == Kind::kBytes ? &*column->ids : nullptr,
                        out});
    return true;
  }

  // Values of 4 and of 8 bytes go that far into their outputs. If it declines, some may be there.
  bool follow(Span record, size_t narrow, size_t wide) const {
    Wire wire(record);
    Span body;
    if (entries_.empty() || !wire.accept(delimited_tag(1)) || !wire.delimited(body)) return false;
    const uint8_t *at = body.data, *const end = body.end();
    for (const Entry& entry : entries_) {
      const ptrdiff_t before = entry.key.size + 6;
      if (end - at < before + 2) return false;
      const ptrdiff_t size = at[1] + 2;
      if (((load<uint64_t>(at) & entry.masks[0]) ^ entry.words[0]) |
          ((load<uint64_t>(at + entry.last) & entry.masks[1]) ^ entry.words[1])) {
        return false;
      }
      if (size > end - at || at[before - 1] != size - before) return false;
      if (entry.last > 8 && std::memcmp(at + 4, entry.key.data, entry.key.size)) return false;
      const Span value{at + before, static_cast<size_t>(size - before)};
      if (entry.kind == Kind::kInt) {
        if (!decode_one_int(value, entry.out + wide)) return false;
      } else if (entry.kind == Kind::kFloat) {
        if (!decode_one_float(value, entry.out + narrow)) return false;
      } else if (entry.ids && !decode_one_id(*entry.ids, value, entry.out + wide)) {
        return false;
      }
      at += size;
    }
    return at == end && wire.done();
  }

 private:
  static constexpr size_t kLongestKey = 120;

  struct Entry {
    uint64_t words[2], masks[2];  // the first and the last eight bytes before the value's size
    size_t last;                  // where the second word is
    Span key;
    Kind kind;
    const Ids* ids;
    uint8_t* out;
  };

  std::vector<Entry> entries_;
};

}  // namespace tfbridge
