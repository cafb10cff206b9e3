#include "feature.h"

#include "varint.h"

namespace tfbridge {
namespace {

// Visits the bytes of each number in a list that gives every number its own tag.
template <class Visit>
bool each_unpacked(const List& list, Visit&& visit) {
  for (Wire wire(list.body); !wire.done();) {
    uint64_t number;
    Span bytes{reinterpret_cast<const uint8_t*>(&number), 8};
    const bool read = list.kind == Kind::kInt ? wire.accept(varint_tag(1)) && wire.varint(number)
                                              : wire.accept(fixed32_tag(1)) && wire.fixed(4, bytes);
    if (!read || !visit(bytes)) return false;
  }
  return true;
}

}  // namespace

int64_t count_values(const List& list) {
  if (list.packed && list.kind == Kind::kInt) return count_varints(list.body);
  if (list.packed) return list.body.size % 4 ? -1 : static_cast<int64_t>(list.body.size / 4);
  int64_t count = 0;
  const auto tally = [&](Span) { return ++count > 0; };
  const bool intact =
      list.kind == Kind::kBytes ? each_item(list.body, tally) : each_unpacked(list, tally);
  return intact ? count : -1;
}

bool decode_numbers(const List& list, uint8_t* out, size_t count) {
  if (list.packed && list.kind == Kind::kInt) {
    return decode_varints(list.body, reinterpret_cast<int64_t*>(out), count);
  }
  if (list.packed) {
    if (list.body.size != 4 * count) return false;
    if (count) std::memcpy(out, list.body.data, list.body.size);
    return true;
  }
  size_t written = 0;
  const bool intact = each_unpacked(list, [&](Span value) {
    if (written == count) return false;
    std::memcpy(out + value.size * written++, value.data, value.size);
    return true;
  });
  return intact && written == count;
}

}  // namespace tfbridge
