#include "example.h"

#include <algorithm>

#include "rows.h"
#include "scalars.h"

namespace tfbridge {
namespace {

// Rows up to this size are decoded in the first cache, and streamed from there.
constexpr size_t kMostStagedBytes = 1 << 15;

Span bytes_of(const std::string& text) {
  return {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
}

struct Place {
  int64_t row, column, step = -1;

  [[noreturn]] void fail(const char* problem, int64_t found = 0) const {
    throw Fault{row, problem, column, found, step};
  }
};

inline List open_cell(const Column& column, Span feature, const Place& place) {
  if (feature.size == 0 && column.fallback) feature = bytes_of(*column.fallback);
  List list;
  if (!open_feature(feature, list)) place.fail("malformed");
  if (list.kind == column.kind) return list;
  if (list.kind != Kind::kNone) place.fail("kind", static_cast<int64_t>(list.kind));
  if (!column.variable) place.fail("missing");
  return {{}, column.kind, false};
}

int64_t checked_count(const Column& column, const List& list, const Place& place) {
  const int64_t count = count_values(list);
  if (count < 0) place.fail("malformed");
  if (column.variable ? count % column.count : count != column.count) place.fail("count", count);
  return count;
}

void add_cell(const Column& column, Span feature, Place place, Cells& cells) {
  const List list = open_cell(column, feature, place);
  cells.value_offsets.push_back(cells.value_offsets.back() + checked_count(column, list, place));
  cells.lists.push_back(list);
}

void add_steps(const Column& column, Span steps, Place place, Cells& cells) {
  if (!steps.data && !column.variable && !column.fallback) place.fail("missing");
  const bool intact = each_item(steps, [&](Span feature) {
    ++place.step;
    add_cell(column, feature, place, cells);
    return true;
  });
  if (!intact) place.fail("malformed");
}

// Exactly `count` values. An unknown string fails, with its place in the list.
bool decode_list(const Column& column, const List& list, int64_t count, const Place& place,
                 uint8_t* out) {
  if (!column.ids) return decode_numbers(list, out, count);
  int64_t done = 0;
  const bool intact = each_item(list.body, [&](Span text) {
    if (done == count) return false;
    const int64_t id = column.ids->of(text);
    if (id < 0) place.fail("word", done);
    std::memcpy(out + 8 * done++, &id, 8);
    return true;
  });
  return intact && done == count;
}

void decode_direct(const Column& column, Span feature, const Place& place, uint8_t* out) {
  const List list = open_cell(column, feature, place);
  if (decode_list(column, list, column.count, place, out)) return;
  checked_count(column, list, place);
  place.fail("malformed");
}

}  // namespace

void Cells::decode(const Column& column, int64_t number, uint8_t* out) const {
  Place place{0, number};
  for (int64_t cell = 0; cell < static_cast<int64_t>(lists.size()); ++cell) {
    while (cell_offsets[place.row + 1] <= cell) ++place.row;
    place.step = column.sequence && column.ids ? cell - cell_offsets[place.row] : -1;
    const int64_t first = value_offsets[cell], count = value_offsets[cell + 1] - first;
    if (!decode_list(column, lists[cell], count, place, out + first * column.value_size())) {
      place.fail("malformed");
    }
  }
}

std::vector<Span> Cells::strings() const {
  std::vector<Span> found;
  found.reserve(value_offsets.back());
  for (const List& list : lists) {
    each_item(list.body, [&](Span value) {
      found.push_back(value);
      return true;
    });
  }
  return found;
}

Parser::Parser(std::vector<Column> columns, bool closed)
    : columns_(std::move(columns)), closed_(closed), with_sequences_(closed) {
  while (size_t{1} << slot_bits_ < 8 * columns_.size()) ++slot_bits_;
  slots_.resize(size_t{1} << slot_bits_);
  for (size_t c = 0; c < columns_.size(); ++c) {
    with_sequences_ |= columns_[c].sequence;
    const Signature signature = sign(bytes_of(columns_[c].key), columns_[c].sequence);
    size_t at = home(signature);
    while (slots_[at].column >= 0) at = (at + 1) & (slots_.size() - 1);
    slots_[at] = {signature, static_cast<int>(c)};
  }
}

inline Parser::Signature Parser::sign(Span key, bool sequence) {
  const uint64_t rest = key.size << 1 | sequence;
  if (key.size >= 8) return {load<uint64_t>(key.data), load<uint64_t>(key.end() - 8), rest};
  if (key.size >= 4) return {load<uint32_t>(key.data), load<uint32_t>(key.end() - 4), rest};
  if (key.size >= 2) return {load<uint16_t>(key.data), load<uint16_t>(key.end() - 2), rest};
  return {key.size ? key.data[0] : 0u, 0, rest};
}

inline size_t Parser::home(const Signature& signature) const {
  const uint64_t mixed = (signature.head + signature.size_and_sequence) * 0x9E3779B97F4A7C15u;
  return ((mixed >> 32 | mixed << 32) + signature.tail) * 0xD6E8FEB86659FD93u >> (64 - slot_bits_);
}

inline int Parser::find(Span key, const Signature& wanted) const {
  for (size_t at = home(wanted);; at = (at + 1) & (slots_.size() - 1)) {
    const auto& [has, column] = slots_[at];
    if (column < 0) return -1;
    if (has == wanted &&
        (key.size <= 16 || std::memcmp(key.data, columns_[column].key.data(), key.size) == 0)) {
      return column;
    }
  }
}

// Inlining all of it keeps the wire readers in registers.
__attribute__((flatten)) void Parser::locate(Span record, int64_t row, Span* found,
                                             Slot* previous) const {
  size_t place = 0;
  const auto note = [&](bool sequence, Span key, Span value) {
    // Most writers keep their keys in one order, so try what the record before had here.
    Slot& guess = previous[place++ % kRemembered];
    const Signature signature = sign(key, sequence);
    if (!(guess.signature == signature) || key.size > 16) guess = {signature, find(key, signature)};
    const int c = guess.column;
    if (c < 0 && closed_) throw Fault{row, "unknown"};
    if (c >= 0 && (value.size || sequence || columns_[c].variable)) found[c] = value;
    return true;
  };
  if (!each_entry(record, with_sequences_, note)) throw Fault{row, "malformed"};
}

void Parser::learn(Span record, const std::vector<Span>& found,
                   const std::vector<uint8_t*>& outputs, Routine& routine) const {
  if (std::any_of(found.begin(), found.end(), [](Span value) { return !value.size; })) return;
  routine.clear();
  const bool fits = each_entry(record, false, [&](bool, Span key, Span) {
    const int c = find(key, sign(key, false));
    return routine.add(key, c < 0 ? nullptr : &columns_[c], c < 0 ? nullptr : outputs[c]);
  });
  if (!fits) routine.clear();
}

std::vector<Cells> Parser::parse(const std::vector<Span>& records,
                                 const std::vector<uint8_t*>& outputs,
                                 const Placement& placement) const {
  const auto [places, batch, scalar_stride] = placement;
  const Streaming streaming;
  alignas(64) uint8_t staged[kMostStagedBytes];
  std::vector<Cells> cells(columns_.size());
  std::vector<Span> found(columns_.size());
  Slot previous[kRemembered];
  Routine routine;
  int64_t misses = 0;
  std::vector<int64_t> floats, integers, words, others;
  for (size_t c = 0; c < columns_.size(); ++c) {
    auto& numbers = columns_[c].kind == Kind::kFloat ? floats : integers;
    (!columns_[c].is_scalar() ? others : columns_[c].ids ? words : numbers).push_back(c);
  }
  for (int64_t row = 0; row < static_cast<int64_t>(records.size()); ++row) {
    if (row + 2 < static_cast<int64_t>(records.size())) prefetch(records[row + 2]);
    const int64_t place = places ? places[row] : row;
    const size_t narrow = scalar_stride ? row * scalar_stride : 4 * place;
    const size_t wide = scalar_stride ? narrow : 8 * place;
    if (routine.follow(records[row], narrow, wide)) continue;
    // Locate first and decode after: the last entry of a key wins, and earlier ones go unchecked.
    std::fill(found.begin(), found.end(), Span{});
    locate(records[row], row, found.data(), previous);
    // Some writers order each record's keys anew, so it gives up if it keeps missing.
    const bool may_learn = others.empty() && misses++ < 2 + row / 16 && records.size() - row > 8;
    if (may_learn) learn(records[row], found, outputs, routine);
    for (const int64_t c : floats) {
      uint8_t* out = outputs[c] + narrow;
      if (!decode_one_float(found[c], out)) decode_direct(columns_[c], found[c], {row, c}, out);
    }
    for (const int64_t c : integers) {
      uint8_t* out = outputs[c] + wide;
      if (!decode_one_int(found[c], out)) decode_direct(columns_[c], found[c], {row, c}, out);
    }
    for (const int64_t c : words) {
      uint8_t* out = outputs[c] + wide;
      if (decode_one_id(*columns_[c].ids, found[c], out)) continue;
      decode_direct(columns_[c], found[c], {row, c}, out);
    }
    for (const int64_t c : others) {
      const Column& column = columns_[c];
      if (column.direct()) {
        const size_t width = column.count * column.value_size();
        uint8_t* const out = outputs[c] + place * width;
        const bool streamed =
            width >= kLeastStreamedRow && width <= sizeof staged && batch * width >= kStreamedBytes;
        decode_direct(column, found[c], {row, c}, streamed ? staged : out);
        if (streamed) streaming.copy({staged, width}, out);
        continue;
      }
      (column.sequence ? add_steps : add_cell)(column, found[c], {row, c}, cells[c]);
      cells[c].cell_offsets.push_back(static_cast<int64_t>(cells[c].lists.size()));
    }
  }
  return cells;
}

}  // namespace tfbridge
