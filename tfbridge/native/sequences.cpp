#include "sequences.h"

#include <algorithm>
#include <map>

namespace tfbridge {
namespace {

void fill(uint8_t* out, Span item, size_t count) {
  if (!count) return;
  std::memcpy(out, item.data, item.size);
  const size_t size = count * item.size;
  for (size_t done = item.size; done < size; done *= 2) {
    std::memcpy(out + done, out, std::min(done, size - done));
  }
}

}  // namespace

void place_pieces(const std::vector<Piece>& pieces, const uint8_t* values, Span pad, uint8_t* rows,
                  size_t items) {
  const size_t width = pad.size;
  size_t done = 0;
  for (const auto [from, to, length] : pieces) {
    fill(rows + done * width, pad, to - done);
    if (length) std::memcpy(rows + to * width, values + from * width, length * width);
    done = to + length;
  }
  fill(rows + done * width, pad, items - done);
}

void number_pieces(const std::vector<Piece>& pieces, size_t row_length, int64_t* segments,
                   int64_t* positions, size_t items) {
  vectorized([&] {
    size_t done = 0, row = 0;
    int64_t segment = 0;
    const auto leave_until = [&](size_t stop) {
      std::fill(segments + done, segments + stop, 0);
      std::fill(positions + done, positions + stop, 0);
    };
    for (const auto [from, to, length] : pieces) {
      if (!length) continue;
      leave_until(to);
      segment = to / row_length == row ? segment + 1 : 1;
      row = to / row_length;
      std::fill_n(segments + to, length, segment);
      for (size_t i = 0; i < length; ++i) positions[to + i] = static_cast<int64_t>(i);
      done = to + length;
    }
    leave_until(items);
  });
}

std::vector<int64_t> best_fit(const std::vector<int64_t>& lengths, int64_t capacity) {
  std::vector<int64_t> rows(lengths.size());
  std::map<int64_t, std::vector<int64_t>> by_room;
  for (size_t i = 0; i < lengths.size(); ++i) {
    int64_t room = capacity, row = static_cast<int64_t>(i);
    if (const auto found = by_room.lower_bound(lengths[i]); found != by_room.end()) {
      room = found->first;
      row = found->second.back();
      found->second.pop_back();
      if (found->second.empty()) by_room.erase(found);
    }
    rows[i] = row;
    if (room > lengths[i]) by_room[room - lengths[i]].push_back(row);
  }
  return rows;
}

}  // namespace tfbridge
