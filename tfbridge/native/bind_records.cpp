// Makes records: from a stream's frames, from byte strings, and from the rows of columns.
#include <algorithm>
#include <utility>

#include "bind_shelf.h"
#include "framing.h"

namespace tfbridge {
namespace {

// Copies each TFRecord frame out of a stream's pieces as they come.
class Framer {
 public:
  // A frame that claims to end after `most_bytes` of the stream stops it, as a bad header does.
  Framer(uint64_t max_payload, uint64_t most_bytes)
      : max_payload_(max_payload), most_bytes_(most_bytes) {
    Shelf::get().count_streams(1);
  }
  Framer(const Framer&) = delete;
  ~Framer() {
    whole_.push_back(open_);
    Shelf::get().release(std::move(whole_));
    Shelf::get().count_streams(-1);
  }

  size_t feed(nb::handle object) {
    const Buffer buffer(object);
    WithoutGil released;
    Span piece = buffer.span();
    while (piece.size && !is_stuck_) {
      if (head_.empty()) copy_whole_frames(piece);
      if (!open_ && !open(piece)) break;
      const size_t count = std::min(open_->size - filled_, piece.size);
      std::memcpy(open_->data + filled_, piece.data, count);
      piece = {piece.data + count, piece.size - count};
      if ((filled_ += count) < open_->size) break;
      keep_whole(open_);
      head_.clear();
      if (filled_ >= kLargeBytes) break;  // it may be taken before the next needs room
    }
    return is_stuck_ ? buffer.size() : buffer.size() - piece.size;
  }

  bool is_stuck() const { return is_stuck_; }
  size_t ready_bytes() const { return ends_.back() - ends_.front() + kOverhead * whole_.size(); }
  nb::bytes rest() const { return nb::bytes(head_.data(), head_.size()); }

  auto take() {
    return std::pair(Records(std::exchange(whole_, {})),
                     to_array(std::exchange(ends_, {ends_.back()})));
  }

 private:
  static constexpr size_t kLargeBytes = 1 << 22, kOverhead = 128;
  static constexpr size_t kShownBytes = 1024;  // enough to tell what else a file is

  // Up to the first that is cut off or has a fault, which is left to `open`.
  void copy_whole_frames(Span& piece) {
    std::vector<int64_t> bounds{0};
    find_frames(piece, 0, max_payload_, bounds);
    const uint64_t room = std::min<uint64_t>(piece.size, most_bytes_ - ends_.back());
    std::vector<size_t> sizes;
    for (size_t i = 1; i < bounds.size() && static_cast<uint64_t>(bounds[i]) <= room; ++i) {
      sizes.push_back(bounds[i] - bounds[i - 1]);
    }
    if (sizes.empty()) return;
    const Records made(Shelf::get().take(sizes));
    for (size_t i = 0; i < sizes.size(); ++i) {
      if (i + 2 < sizes.size()) prefetch({made.at(i + 2)->data, sizes[i + 2]});
      std::memcpy(made.at(i)->data, piece.data, sizes[i]);
      piece = {piece.data + sizes[i], piece.size - sizes[i]};
      keep_whole(made.at(i));
    }
  }

  void keep_whole(Record*& record) {
    whole_.push_back(record);
    ends_.push_back(ends_.back() + static_cast<int64_t>(std::exchange(record, nullptr)->size));
  }

  bool open(Span& piece) {
    const auto keep = [&](size_t size) {
      const size_t count = std::min(size - head_.size(), piece.size);
      head_.insert(head_.end(), piece.data, piece.data + count);
      piece = {piece.data + count, piece.size - count};
    };
    keep(kHeaderBytes);
    if (head_.size() < kHeaderBytes) return false;
    size_.clear();
    is_stuck_ = find_frames({head_.data(), kHeaderBytes}, 0, max_payload_, size_) ||
                static_cast<uint64_t>(ends_.back() + size_[0]) > most_bytes_;
    if (is_stuck_) return keep(kShownBytes), false;
    open_ = Shelf::get().take({static_cast<size_t>(size_[0])})[0];
    std::memcpy(open_->data, head_.data(), filled_ = kHeaderBytes);
    return true;
  }

  uint64_t max_payload_, most_bytes_;
  std::vector<uint8_t> head_;  // of the frame that is not yet whole
  Record* open_ = nullptr;
  size_t filled_ = 0;
  bool is_stuck_ = false;
  std::vector<Record*> whole_;
  std::vector<int64_t> ends_{0}, size_;
};

template <class Size>
std::vector<uint8_t*> allocate(const Records& records, Size size_of) {
  std::vector<size_t> sizes(records.size());
  for (size_t i = 0; i < sizes.size(); ++i) sizes[i] = size_of(i);
  std::vector<uint8_t*> targets(sizes.size());
  const std::vector<Record*> taken = Shelf::get().take(sizes);
  for (size_t i = 0; i < targets.size(); ++i) targets[i] = (records.at(i) = taken[i])->data;
  return targets;
}

Records blanks(size_t count) { return Records(std::vector<Record*>(count)); }

// A record is its row of each dense column, and then each other value after its length.
Records packed(size_t count, const nb::list& arrays, const std::vector<Spans>& others) {
  const DenseColumns dense(arrays, count, false);
  for (const Spans& column : others) expect(column.items.size() == count, "the lengths differ");
  const Records made = blanks(count);
  GilRelease released(count > 16);
  const std::vector<uint8_t*> targets = allocate(made, [&](size_t i) {
    size_t size = dense.width;
    for (const Spans& column : others) size += sizeof(size_t) + column.items[i].size;
    return size;
  });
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
  return made;
}

std::vector<Spans> unpack(const Spans& records, const nb::list& arrays, size_t other_count) {
  const size_t count = records.items.size();
  const DenseColumns dense(arrays, count, true);
  std::vector<Spans> others(other_count, {std::vector<Span>(count), records.owner});
  GilRelease released(count > 16);
  for (size_t i = 0; i < count; ++i) {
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
  return others;
}

Records copies(const Spans& spans) {
  const Records made = blanks(spans.items.size());
  copy_each(spans, allocate(made, [&](size_t i) { return spans.items[i].size; }));
  return made;
}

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
      .def_static("blanks", blanks)
      .def_static("copies", copies)
      .def_static("packed", packed)
      .def_static("joined", &Records::joined)
      .def("__len__", &Records::size)
      .def("__getitem__", &Records::slice)
      .def("__setitem__", &Records::put)
      .def("take", &Records::take)
      .def("pop", &Records::pop)
      .def("spans", [](const Records& records) {
        GilRelease released(records.size() > 1 << 12);
        return records.spans();
      });
  module.def("unpack", unpack);
  nb::class_<Framer>(module, "Framer")
      .def(nb::init<uint64_t, uint64_t>())
      .def_prop_ro("ready_bytes", &Framer::ready_bytes)
      .def_prop_ro("is_stuck", &Framer::is_stuck)
      .def("feed", &Framer::feed)
      .def("take", &Framer::take)
      .def("rest", &Framer::rest);
  module.def("scatter", scatter);
}

}  // namespace tfbridge
