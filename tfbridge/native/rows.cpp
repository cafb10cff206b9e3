#include "rows.h"

#include <algorithm>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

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

// Calls copy(record, its place in the record, its place in the column, width) for each value,
// and fetch(record) a little before.
template <class Fetch, class Copy>
void each_value(const std::vector<Dense>& columns, size_t count, Fetch fetch, Copy copy) {
  for (size_t first = 0; first < count; first += kRecordsAtOnce) {
    const size_t last = std::min(first + kRecordsAtOnce, count);
    size_t place = 0, fetched = 0;
    const size_t later = std::min(kRecordsAtOnce, count - last);
    for (const Dense column : columns) {
      // A few at a time, or the processor would drop most.
      const size_t until = std::min(fetched + kRecordsAtOnce / columns.size() + 1, later);
      for (; fetched < until; ++fetched) fetch(last + fetched);
      // The hardware cannot follow so many columns at once.
      if (column.width <= 8) prefetch({column.data + last * column.width, later * column.width});
      with_width(column.width, [=](auto width) {
        for (size_t i = first; i < last; ++i) copy(i, place, column.data + i * width, width);
      });
      place += column.width;
    }
  }
}

}  // namespace

#if defined(__x86_64__)
Streaming::~Streaming() { _mm_sfence(); }

void Streaming::copy(Span from, uint8_t* to) const {
  size_t done = std::min(-reinterpret_cast<size_t>(to) % 64, from.size);  // only whole lines gain
  std::memcpy(to, from.data, done);
  for (; done + 64 <= from.size; done += 64) {
    for (size_t at = done; at < done + 64; at += 16) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at), load<__m128i>(from.data + at));
    }
  }
  std::memcpy(to + done, from.data + done, from.size - done);
}
#else
Streaming::~Streaming() = default;
void Streaming::copy(Span from, uint8_t* to) const { std::memcpy(to, from.data, from.size); }
#endif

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
  each_value(
      columns, records.size(), [](size_t) {},
      [to = records.data()](size_t i, size_t place, const uint8_t* value, auto width) {
        std::memcpy(to[i] + place, value, width);
      });
}

void read_rows(const std::vector<Span>& records, const std::vector<Dense>& columns) {
  size_t width = 0;
  for (const Dense column : columns) width += column.width;
  const auto fetch = [&](size_t i) { prefetch({records[i].data, width}); };
  each_value(columns, records.size(), fetch,
             [from = records.data()](size_t i, size_t place, uint8_t* value, auto width) {
               std::memcpy(value, from[i].data + place, width);
             });
}

}  // namespace tfbridge
