#include "steps.h"

namespace tfbridge {
namespace {

bool cut_items(Span body, size_t each, std::vector<Span>& steps) {
  const uint8_t* start = body.data;
  size_t seen = 0;
  const bool intact = each_item(body, [&](Span item) {
    if (++seen % each) return true;
    steps.push_back({start, static_cast<size_t>(item.end() - start)});
    start = item.end();
    return true;
  });
  return intact && seen % each == 0;
}

bool cut_bytes(Span body, size_t each, std::vector<Span>& steps) {
  if (body.size % each) return false;
  for (size_t at = 0; at < body.size; at += each) steps.push_back({body.data + at, each});
  return true;
}

bool cut_varints(Span body, size_t each, std::vector<Span>& steps) {
  size_t start = 0, seen = 0;
  for (size_t at = 0; at < body.size; ++at) {
    if (body.data[at] >= 128 || ++seen % each) continue;
    steps.push_back({body.data + start, at + 1 - start});
    start = at + 1;
  }
  return start == body.size;
}

}  // namespace

bool find_steps(Span record, const Cut& cut, std::vector<Span>& steps) {
  Span feature{record.data, 0};
  int times = 0;
  const auto note = [&](bool sequence, Span key, Span value) {
    const bool wanted = sequence == (cut.unit == Unit::kListed) && key.size == cut.key.size &&
                        (!key.size || std::memcmp(key.data, cut.key.data, key.size) == 0);
    if (wanted) feature = value, ++times;
    return true;
  };
  if (!each_entry(record, cut.unit == Unit::kListed, note) || times > 1) return false;
  if (cut.unit == Unit::kFeature) return steps.push_back(feature), true;
  if (!times) return false;  // it may have a default
  if (cut.unit == Unit::kListed) return cut_items(feature, 1, steps);
  List list;
  if (!open_feature(feature, list)) return false;
  if (cut.unit == Unit::kFloats || cut.unit == Unit::kVarints) {
    const bool floats = cut.unit == Unit::kFloats;
    if (list.kind != (floats ? Kind::kFloat : Kind::kInt)) return false;
    return (list.packed || !list.body.size) &&
           (floats ? cut_bytes : cut_varints)(list.body, cut.size, steps);
  }
  if (list.kind != Kind::kBytes) return false;
  if (cut.unit == Unit::kStrings) return cut_items(list.body, cut.size, steps);
  Wire wire(list.body);
  Span only;
  return wire.accept(delimited_tag(1)) && wire.delimited(only) && wire.done() &&
         cut_bytes(only, cut.size, steps);
}

}  // namespace tfbridge
