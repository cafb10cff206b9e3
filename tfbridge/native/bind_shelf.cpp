#include "bind_shelf.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

namespace tfbridge {
namespace {

constexpr size_t kMostSpareBytes = 1 << 26, kIdleBytes = 1 << 23, kLargestSpare = 1 << 22;
constexpr size_t kLookAhead = 16, kMany = 256;

// Sixteen capacities for each power of two.
std::pair<size_t, size_t> size_class(size_t size) {
  const size_t last = std::max<size_t>(size, 32) - 1;
  const size_t shift = 59 - __builtin_clzll(last), steps = last >> shift;
  return {16 * shift + steps - 16, (steps + 1) << shift};
}

// Records lie all over, so each is asked for a little before it is visited.
template <class Visit>
void each_record(Record* const* records, size_t count, Visit visit) {
  for (size_t i = 0; i < count; ++i) {
    if (i + kLookAhead < count) __builtin_prefetch(records[i + kLookAhead], 1);
    if (records[i]) visit(*records[i]);
  }
}

Records shared(std::vector<Record*> items) {
  GilRelease released(items.size() > kMany);
  Shelf::get().share(items);
  released.end();
  return Records(std::move(items));
}

}  // namespace

Shelf& Shelf::get() {
  // Never destroyed, since a thread may still hold records at exit.
  static Shelf* const shelf = [] {
    const auto unlock = [] { get().mutex_.unlock(); };
    pthread_atfork([] { get().mutex_.lock(); }, unlock, unlock);
    return new Shelf;
  }();
  return *shelf;
}

std::vector<Record*> Shelf::take(const std::vector<size_t>& sizes) {
  std::vector<Record*> records(sizes.size());
  try {
    reserve(sizes, records);
    // Outside the lock, also because tracemalloc would take the GIL.
    for (size_t i = 0; i < records.size(); ++i) {
      uint8_t*& data = records[i]->data;
      if (!data) data = static_cast<uint8_t*>(PyMem_RawMalloc(size_class(sizes[i]).second));
      if (!data) throw std::bad_alloc();
    }
  } catch (...) {
    release(std::move(records));
    throw;
  }
  return records;
}

void Shelf::reserve(const std::vector<size_t>& sizes, std::vector<Record*>& records) {
  const std::lock_guard lock(mutex_);
  if (!released_.empty()) settle();
  for (size_t i = 0; i < sizes.size(); ++i) {
    const auto [place, capacity] = size_class(sizes[i]);
    const bool has_spare = !spares_[place].empty();
    std::vector<Record*>& from = has_spare ? spares_[place] : blanks_;
    if (from.empty()) from.push_back(&all_.emplace_back());
    if (from.size() > kLookAhead) __builtin_prefetch(from[from.size() - kLookAhead], 1);
    Record& record = *(records[i] = from.back());
    from.pop_back();
    record = {has_spare ? record.data : nullptr, sizes[i], 1};
    spare_bytes_ -= has_spare ? capacity : 0, ++in_use_;
  }
}

void Shelf::share(const std::vector<Record*>& records) {
  const std::lock_guard lock(mutex_);
  each_record(records.data(), records.size(), [](Record& record) { ++record.holders; });
}

void Shelf::release(std::vector<Record*> records) noexcept {
  const std::lock_guard lock(mutex_);
  const bool may_wait = streams_ && records.size() > kMany;
  released_.push_back(std::move(records));
  if (!may_wait) settle();
}

void Shelf::count_streams(int more) noexcept {
  const std::lock_guard lock(mutex_);
  streams_ += more;
  settle();
}

void Shelf::settle() noexcept {
  const auto drop = [this](Record& record) {
    if (--record.holders) return;
    --in_use_;
    const auto [place, capacity] = size_class(record.size);
    if (!record.data || capacity > kLargestSpare || spare_bytes_ + capacity > kMostSpareBytes) {
      PyMem_RawFree(record.data);
      blanks_.push_back(&record);
    } else {
      spares_[place].push_back(&record);
      spare_bytes_ += capacity;
    }
  };
  for (const auto& records : released_) each_record(records.data(), records.size(), drop);
  released_.clear();
  if (in_use_ || spare_bytes_ < kIdleBytes) return;
  for (std::vector<Record*>& spares : spares_) {
    for (Record* const spare : spares) PyMem_RawFree(spare->data), blanks_.push_back(spare);
    spares.clear();
  }
  spare_bytes_ = 0;
}

Records Records::slice(const nb::slice& rows) const {
  const auto [start, stop, step, count] = rows.compute(size_);
  expect(step == 1, "a slice has no step");
  Records view = *this;
  view.start_ += start, view.size_ = count;
  return view;
}

Records Records::joined(const std::vector<Records>& parts) {
  const auto is_gap = [](const Records& one, const Records& next) {
    return one.base_ != next.base_ || one.start_ + one.size_ != next.start_;
  };
  if (!parts.empty() && std::adjacent_find(parts.begin(), parts.end(), is_gap) == parts.end()) {
    Records view = parts.front();
    view.size_ = parts.back().start_ + parts.back().size_ - view.start_;
    return view;
  }
  std::vector<Record*> items;
  for (const Records& part : parts) {
    const auto first = part.base_->items.begin() + part.start_;
    items.insert(items.end(), first, first + part.size_);
  }
  return shared(std::move(items));
}

Records Records::take(const Integers& rows) const {
  std::vector<Record*> items(rows.size());
  for (size_t i = 0; i < items.size(); ++i) items[i] = at(rows(i));
  return shared(std::move(items));
}

Records Records::pop(const Integers& rows) {
  Records taken{std::vector<Record*>(rows.size())};
  for (size_t i = 0; i < rows.size(); ++i) std::swap(taken.at(i), at(rows(i)));
  return taken;
}

void Records::put(const Integers& rows, const Records& values) {
  expect(values.size() == rows.size(), "the lengths differ");
  const auto first = values.base_->items.begin() + values.start_;
  const Records own = shared({first, first + values.size_});
  for (size_t i = 0; i < rows.size(); ++i) std::swap(own.at(i), at(rows(i)));
}

Spans Records::spans() const {
  Spans spans{{}, base_};
  spans.items.reserve(size_);
  each_record(base_->items.data() + start_, size_,
              [&](const Record& record) { spans.items.push_back({record.data, record.size}); });
  expect(spans.items.size() == size_, "a record is blank");
  return spans;
}

}  // namespace tfbridge
