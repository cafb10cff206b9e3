#include "rows.h"

#include <algorithm>
#include <type_traits>

namespace tfbridge {
namespace {

constexpr size_t kRecordsAtOnce = 32;  // they stay in the first cache while each column visits them

// A copy of a constant size is one instruction.
template <class Loop>
void with_width(size_t width, Loop loop) {
  if (width == 4) return loop(std::integral_constant<size_t, 4>());
  if (width == 8) return loop(std::integral_constant<size_t, 8>());
  if (width) loop(width);
}

// Calls copy(record, its place in the record, its place in the column, width) for each value.
template <class Copy>
void each_value(const std::vector<Dense>& columns, size_t count, Copy copy) {
  for (size_t first = 0; first < count; first += kRecordsAtOnce) {
    const size_t last = std::min(first + kRecordsAtOnce, count);
    size_t place = 0;
    for (const Dense column : columns) {
      with_width(column.width, [=](auto width) {
        for (size_t i = first; i < last; ++i) copy(i, place, column.data + i * width, width);
      });
      place += column.width;
    }
  }
}

}  // namespace

void scatter_rows(Dense from, Dense to, const std::vector<int64_t>& rows) {
  with_width(from.width, [from, to, &rows](auto width) {
    const uint8_t* next = from.data;
    for (const int64_t row : rows) {
      std::memcpy(to.data + row * width, next, width);
      next += width;
    }
  });
}

void write_rows(const std::vector<Dense>& columns, const std::vector<uint8_t*>& records) {
  each_value(columns, records.size(),
             [to = records.data()](size_t i, size_t place, const uint8_t* value, auto width) {
               std::memcpy(to[i] + place, value, width);
             });
}

void read_rows(const std::vector<Span>& records, const std::vector<Dense>& columns) {
  each_value(columns, records.size(),
             [from = records.data()](size_t i, size_t place, uint8_t* value, auto width) {
               std::memcpy(value, from[i].data + place, width);
             });
}

}  // namespace tfbridge
