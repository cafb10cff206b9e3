// Records that wait in buffers. Each has memory of its own, so that it keeps no other alive, and
// none is a Python object. The GIL guards their counts and the shelf.
#include <algorithm>
#include <deque>
#include <utility>

#include "bind.h"
#include "rows.h"

namespace tfbridge {
namespace {

// Apart from its bytes, so that counting its holders misses no cache.
struct Record {
  uint8_t* data;
  size_t size;
  size_t holders;
  Buffer* lender;  // if the bytes are not the shelf's
};

// Keeps released memory by size, for the next records.
class Shelf {
 public:
  Record* take(size_t size) {
    const auto [place, capacity] = size_class(size);
    if (spares_[place].empty()) {
      Record* const record = blank();
      record->data = static_cast<uint8_t*>(PyMem_RawMalloc(capacity));
      if (!record->data) throw std::bad_alloc();
      spares_[place].push_back(record);
      spare_bytes_ += capacity;
    }
    Record* const record = spares_[place].back();
    spares_[place].pop_back();
    spare_bytes_ -= capacity;
    record->size = size, record->holders = 1;
    return record;
  }

  Record* borrow(nb::handle object) {
    auto lender = std::make_unique<Buffer>(object);
    Record* const record = blank();
    *record = {lender->data(), lender->size(), 1, lender.release()};
    return record;
  }

  void release(Record* record) noexcept {
    if (!record || --record->holders) return;
    const auto [place, capacity] = size_class(record->size);
    if (!record->lender && spare_bytes_ + capacity <= kMostSpareBytes) {
      spare_bytes_ += capacity;
      return spares_[place].push_back(record);
    }
    const Record old = std::exchange(*record, {});
    blanks_.push_back(record);
    old.lender ? delete old.lender : PyMem_RawFree(old.data);
  }

 private:
  static constexpr size_t kMostSpareBytes = 1 << 24;

  // Sixteen capacities for each power of two.
  static std::pair<size_t, size_t> size_class(size_t size) {
    const size_t last = std::max<size_t>(size, 32) - 1;
    const size_t shift = 59 - __builtin_clzll(last), steps = last >> shift;
    return {16 * shift + steps - 16, (steps + 1) << shift};
  }

  Record* blank() {
    if (blanks_.empty()) return &all_.emplace_back();
    Record* const record = blanks_.back();
    blanks_.pop_back();
    return record;
  }

  std::deque<Record> all_;
  std::vector<Record*> blanks_, spares_[16 * 60];
  size_t spare_bytes_ = 0;
};

// Never destroyed, since a thread may still hold records at exit.
Shelf& shelf = *new Shelf;

class Records {
 public:
  explicit Records(size_t blanks = 0) : items_(blanks) {}
  Records(Records&& other) noexcept : items_(std::exchange(other.items_, {})) {}
  ~Records() {
    for (Record* const record : items_) shelf.release(record);
  }

  size_t size() const { return items_.size(); }

  static Records around(nb::handle object) {
    Records made(1);
    made.items_[0] = shelf.borrow(object);
    return made;
  }

  static Records copies(const Spans& spans) {
    Records made(spans.items.size());
    copy_each(spans, made.allocate([&](size_t i) { return spans.items[i].size; }));
    return made;
  }

  // A record is its row of each dense column, and then each other value after its length.
  static Records packed(size_t count, const nb::list& arrays, const std::vector<Spans>& others) {
    const DenseColumns dense(arrays, count, false);
    for (const Spans& column : others) expect(column.items.size() == count, "the lengths differ");
    Records made(count);
    const std::vector<uint8_t*> targets = made.allocate([&](size_t i) {
      size_t size = dense.width;
      for (const Spans& column : others) size += sizeof(size_t) + column.items[i].size;
      return size;
    });
    GilRelease released(count > 16);
    write_rows(dense.columns, targets);
    for (size_t i = 0; i < count; ++i) {
      uint8_t* to = targets[i] + dense.width;
      for (const Spans& column : others) {
        const Span value = column.items[i];
        std::memcpy(to, &value.size, sizeof(size_t));
        if (value.size) std::memcpy(to + sizeof(size_t), value.data, value.size);
        to += sizeof(size_t) + value.size;
      }
    }
    released.end();
    return made;
  }

  std::vector<Spans> unpack(const nb::list& arrays, size_t other_count) const {
    const DenseColumns dense(arrays, size(), true);
    const Spans records = spans();
    std::vector<Spans> others(other_count, {std::vector<Span>(size()), records.owner});
    GilRelease released(size() > 16);
    for (size_t i = 0; i < size(); ++i) {
      const Span record = records.items[i];
      size_t at = dense.width;
      for (Spans& column : others) {
        expect(at <= record.size && record.size - at >= sizeof(size_t), "a record is too short");
        const size_t length = std::min(load<size_t>(record.data + at), record.size);
        column.items[i] = {record.data + at + sizeof(size_t), length};
        at += sizeof(size_t) + length;
      }
      expect(at == record.size, "a record has another size");
    }
    read_rows(records.items, dense.columns);
    released.end();
    return others;
  }

  static Records joined(const std::vector<const Records*>& parts) {
    Records made;
    for (const Records* part : parts) {
      expect(part, "a part is missing");
      for (Record* const record : part->items_) made.share(record);
    }
    return made;
  }

  Records slice(const nb::slice& rows) const {
    const auto [start, stop, step, count] = rows.compute(size());
    Records made;
    made.items_.reserve(count);
    for (size_t i = 0; i < count; ++i) made.share(items_[start + i * step]);
    return made;
  }

  Records take(const Integers& rows) const {
    Records made;
    made.items_.reserve(rows.size());
    for (size_t i = 0; i < rows.size(); ++i) made.share(items_.at(rows(i)));
    return made;
  }

  void put(const Integers& rows, const Records* values) {
    expect(!values || values->size() == rows.size(), "the lengths differ");
    for (size_t i = 0; i < rows.size(); ++i) {
      Record*& slot = items_.at(rows(i));
      Record* const record = values ? values->items_[i] : nullptr;
      if (record) ++record->holders;
      shelf.release(std::exchange(slot, record));
    }
  }

  Spans spans() const {
    Spans spans{{}, std::make_shared<Records>(joined({this}))};
    spans.items.reserve(size());
    for (const Record* record : items_) {
      expect(record, "a record is blank");
      spans.items.push_back({record->data, record->size});
    }
    return spans;
  }

 private:
  void share(Record* record) {
    items_.push_back(record);
    if (record) ++record->holders;
  }

  template <class Size>
  std::vector<uint8_t*> allocate(Size size_of) {
    std::vector<uint8_t*> targets(size());
    for (size_t i = 0; i < size(); ++i) targets[i] = (items_[i] = shelf.take(size_of(i)))->data;
    return targets;
  }

  std::vector<Record*> items_;
};

void scatter(const nb::list& arrays, const Integers& rows, const nb::list& outs, size_t out_count) {
  const DenseColumns from(arrays, rows.size(), false), to(outs, out_count, true);
  expect(from.columns.size() == to.columns.size(), "the columns differ");
  GilRelease released(rows.size() * from.width > 1 << 14);
  std::vector<int64_t> places(rows.size());
  for (size_t i = 0; i < places.size(); ++i) {
    expect(static_cast<size_t>(places[i] = rows(i)) < out_count, "a row is out of range");
  }
  for (size_t c = 0; !places.empty() && c < to.columns.size(); ++c) {
    expect(from.columns[c].width == to.columns[c].width, "the columns differ");
    scatter_rows(from.columns[c], to.columns[c], places);
  }
}

}  // namespace

void bind_records(nb::module_& module) {
  nb::class_<Records>(module, "Records")
      .def(nb::init<size_t>())
      .def_static("around", &Records::around)
      .def_static("copies", &Records::copies)
      .def_static("packed", &Records::packed)
      .def_static("joined", &Records::joined)
      .def("__len__", &Records::size)
      .def("__getitem__", &Records::slice)
      .def("__setitem__", &Records::put, "rows"_a, "values"_a.none())
      .def("take", &Records::take)
      .def("spans", &Records::spans)
      .def("unpack", &Records::unpack);
  module.def("scatter", scatter);
}

}  // namespace tfbridge
