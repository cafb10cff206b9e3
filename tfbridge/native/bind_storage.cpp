#include <sys/mman.h>

#include <thread>
#include <utility>

#include "bind_shelf.h"
#include "boxes.h"
#include "crc32c.h"
#include "files.h"
#include "framing.h"

namespace tfbridge {
namespace {

using Table = nb::ndarray<const int64_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

// Each file's index: where its records start, and where the last one ends.
struct OffsetTable {
  std::vector<std::shared_ptr<Buffer>> offsets;

  bool has(int64_t file, int64_t record) const {
    const Buffer* index = offsets.at(file).get();
    return index && record >= 0 && static_cast<size_t>(record) + 1 < index->size() / 8;
  }

  const uint8_t* entry(int64_t file, int64_t record) const {
    expect(has(file, record), "a record is not in the index");
    return offsets[file]->data() + 8 * record;
  }

  std::vector<Range> ranges(const Integers& files, const Integers& records) const {
    expect(files.size() == records.size(), "the lengths differ");
    std::vector<Range> found(files.size());
    for (size_t i = 0; i < found.size(); ++i) __builtin_prefetch(entry(files(i), records(i)));
    for (size_t i = 0; i < found.size(); ++i) {
      const uint8_t* const at = entry(files(i), records(i));
      const int64_t start = load<int64_t>(at), stop = load<int64_t>(at + 8);
      expect(0 <= start && start <= stop, "the index is out of order");
      found[i] = {files(i), start, stop - start, nullptr, static_cast<int64_t>(i)};
    }
    return found;
  }

  // Of those that it has, as a file may be indexed only when it is first read.
  int64_t total_size(const Integers& files, const Integers& records) const {
    expect(files.size() == records.size(), "the lengths differ");
    uint64_t total = 0;
    for (size_t i = 0; i < files.size(); ++i) {
      if (!has(files(i), records(i))) continue;
      const uint8_t* const at = entry(files(i), records(i));
      total += load<uint64_t>(at + 8) - load<uint64_t>(at);
    }
    return static_cast<int64_t>(total);
  }

  auto starts(const Integers& files, const Integers& records) const {
    std::vector<int64_t> found;
    for (const Range& range : ranges(files, records)) found.push_back(range.start);
    return to_array(std::move(found));
  }

  // For a table that holds one number for each record, in place of offsets.
  auto values(const Integers& files, const Integers& records) const {
    expect(files.size() == records.size(), "the lengths differ");
    std::vector<int64_t> found(files.size());
    for (size_t i = 0; i < found.size(); ++i) {
      const Buffer* own = offsets.at(files(i)).get();
      expect(own && static_cast<size_t>(records(i)) < own->size() / 8, "there is no such record");
      found[i] = load<int64_t>(own->data() + 8 * records(i));
    }
    return to_array(std::move(found));
  }
};

// Where a batch's records lie until it has been parsed.
struct Workspace {
  std::unique_ptr<uint8_t[]> bytes;
  size_t capacity = 0;
  std::vector<Block> lent;
  std::thread::id user;  // in whose core's cache it probably is

  // Gives each range a place. Sizes vary from batch to batch, so there is room to spare.
  void arrange(std::vector<Range>& ranges) {
    size_t size = 0;
    for (const Range& range : ranges) size += range.size;
    if (size > capacity || size < capacity / 8) {
      bytes.reset(), capacity = 0;
      bytes.reset(new uint8_t[size + size / 4]);
      capacity = size + size / 4;
    }
    uint8_t* out = bytes.get();
    for (Range& range : ranges) range.out = std::exchange(out, out + range.size);
  }
};

// Fresh pages cost more to touch than to fill, so workspaces are used again. The GIL guards this.
class Workspaces {
 public:
  std::shared_ptr<Workspace> take() {
    if (spare_->empty()) spare_->push_back(std::make_unique<Workspace>());
    for (auto& spare : *spare_) {
      if (spare->user == std::this_thread::get_id()) std::swap(spare, spare_->back());
    }
    Workspace* const taken = spare_->back().release();
    taken->user = std::this_thread::get_id();
    spare_->pop_back();
    return {taken, [spare = spare_](Workspace* returned) {
              returned->lent.clear();
              spare->emplace_back(returned);
            }};
  }

 private:
  using Spare = std::vector<std::unique_ptr<Workspace>>;
  std::shared_ptr<Spare> spare_ = std::make_shared<Spare>();
};

// Entries are set once, under the GIL, before any call reads them.
struct FileTable {
  std::vector<File> files;
  std::shared_ptr<BlockCache> cache = std::make_shared<BlockCache>();
  Workspaces workspaces;

  void set(size_t index, const nb::bytes& path, int descriptor, int64_t size, int64_t modified_ns) {
    files.at(index) = {{path.c_str(), path.size()}, descriptor, size, modified_ns};
  }

  void read(const Integers& indexes, const Integers& starts, const Integers& offsets,
            nb::handle object) const {
    const Buffer out(object, true);
    const size_t count = indexes.size();
    expect(starts.size() == count && offsets.size() == count + 1, "the lengths differ");
    WithoutGil released;
    std::vector<Range> ranges(count);
    for (size_t i = 0; i < count; ++i) {
      const int64_t first = offsets(i), last = offsets(i + 1);
      expect(static_cast<size_t>(indexes(i)) < files.size() && starts(i) >= 0 && 0 <= first &&
                 first <= last && last <= static_cast<int64_t>(out.size()),
             "a range is out of bounds");
      ranges[i] = {indexes(i), starts(i), last - first, out.data() + first,
                   static_cast<int64_t>(i)};
    }
    read_ranges(files, *cache, std::move(ranges));
  }

  void read_rows(const Integers& indexes, const Integers& rows, const Integers& bases, int64_t step,
                 nb::handle object) const {
    const Buffer out(object, true);
    const size_t count = indexes.size(), size = count ? out.size() / count : 0;
    expect(rows.size() == count && bases.size() == files.size() && size * count == out.size(),
           "the lengths differ");
    WithoutGil released;
    std::vector<Range> ranges(count);
    for (size_t i = 0; i < count; ++i) {
      int64_t start = 0;
      expect(static_cast<size_t>(indexes(i)) < files.size() && bases(indexes(i)) >= 0 &&
                 !__builtin_mul_overflow(rows(i), step, &start) && start >= 0 &&
                 !__builtin_add_overflow(start, bases(indexes(i)), &start),
             "a range is out of bounds");
      ranges[i] = {indexes(i), start, static_cast<int64_t>(size), out.data() + i * size,
                   static_cast<int64_t>(i)};
    }
    read_ranges(files, *cache, std::move(ranges));
  }

  // A file's entry in `arrays` has a line for each of its arrays: see sources/hdf5/located.py.
  // Gives the boxes that it did not read, as their arrays are not stored plainly.
  auto read_boxes(const OffsetTable& arrays, const Integers& indexes, const Integers& lines,
                  const Table& starts, const Table& sizes, int64_t item_bytes,
                  nb::handle object) const {
    const Buffer out(object, true);
    const size_t count = indexes.size(), rank = starts.shape(1), width = 3 + 2 * rank;
    expect(arrays.offsets.size() == files.size() && lines.size() == count && rank &&
               rank <= kMaxRank && starts.shape(0) == count && sizes.size() == starts.size(),
           "the lengths differ");
    std::vector<int64_t> others;
    GilRelease released(true);
    std::vector<Range> ranges;
    size_t done = 0;
    for (size_t i = 0; i < count; ++i) {
      const Buffer* entry = arrays.offsets.at(indexes(i)).get();
      const size_t known = entry ? entry->size() / 8 : 0;
      expect(static_cast<size_t>(lines(i)) < known / width, "there is no such array");
      const auto* numbers = reinterpret_cast<const int64_t*>(entry->data());
      const int64_t* line = numbers + lines(i) * width;
      const StoredArray array{rank, item_bytes, line + 3, line + 3 + rank, numbers + line[2]};
      const Box box{indexes(i), static_cast<int64_t>(i), &starts(i, 0), &sizes(i, 0),
                    out.data() + done};
      size_t bytes = item_bytes, chunks = 1;
      for (size_t axis = 0; axis < rank; ++axis) {
        const int64_t side = array.chunk_shape[axis];
        expect(box.start[axis] >= 0 && box.size[axis] >= 0 && side > 0 &&
                   box.size[axis] <= array.shape[axis] - box.start[axis] &&
                   !__builtin_mul_overflow(bytes, box.size[axis], &bytes),
               "a box is out of bounds");
        chunks *= (array.shape[axis] + side - 1) / side;
      }
      expect(bytes <= out.size() - done, "the output has another size");
      done += bytes;
      if (line[0] != 0 || line[1] != item_bytes) {
        others.push_back(box.row);
        continue;
      }
      expect(line[2] >= 0 && line[2] + 2 * chunks <= known, "a chunk is not listed");
      read_box(files, array, box, ranges);
    }
    read_ranges(files, *cache, std::move(ranges));
    released.end();
    return to_array(std::move(others));
  }

  nb::bytes read_one(size_t index, int64_t start, int64_t size) const {
    expect(index < files.size() && start >= 0 && size >= 0, "a range is out of bounds");
    nb::bytes content = blank_bytes(size);
    GilRelease released(true);
    read_ranges(files, *cache, {{static_cast<int64_t>(index), start, size, contents(content), 0}});
    released.end();
    return content;
  }

  Spans payloads(const OffsetTable& table, const Integers& indexes, const Integers& records) {
    expect(table.offsets.size() == files.size(), "the tables are of different files");
    const std::shared_ptr<Workspace> workspace = workspaces.take();
    WithoutGil released;
    std::vector<Range> ranges = table.ranges(indexes, records);
    workspace->arrange(ranges);
    return {read_payloads(files, *cache, std::move(ranges), indexes.size(), workspace->lent),
            workspace};
  }

  // This table and `table` must outlive the result.
  Feed feed(const OffsetTable& table, const Integers& indexes, const Integers& records) {
    expect(table.offsets.size() == files.size(), "the tables are of different files");
    const std::shared_ptr<Workspace> workspace = workspaces.take();
    return {indexes.size(), [=, &table](const Feed::Visit& visit) {
              std::vector<Range> all = table.ranges(indexes, records);
              sort_by_place(all);
              for (auto next = all.begin(); next != all.end();) {
                std::vector<Range> ranges;
                std::vector<int64_t> rows;
                for (size_t bytes = 0; next != all.end() && bytes < Feed::kBytesAtOnce; ++next) {
                  bytes += ranges.emplace_back(*next).size;
                  rows.push_back(std::exchange(ranges.back().row, rows.size()));
                }
                workspace->lent.clear();
                workspace->arrange(ranges);
                visit(read_payloads(files, *cache, std::move(ranges), all.size(), workspace->lent),
                      rows);
              }
            }};
  }
};

// Those of the frames from `first` on, until they come to `most_bytes`.
std::vector<Span> checked_payloads(const std::vector<Span>& frames, size_t first,
                                   size_t most_bytes) {
  std::vector<Span> payloads;
  for (size_t i = first, bytes = 0; i < frames.size() && bytes < most_bytes; ++i) {
    if (i + 1 < frames.size()) prefetch(frames[i + 1]);
    bytes += payloads.emplace_back(checked_payload(frames[i], static_cast<int64_t>(i))).size;
  }
  return payloads;
}

// Python's own mmap keeps a descriptor open for each mapping.
nb::object map_file(int descriptor, size_t size, bool writable) {
  const int access = writable ? PROT_READ | PROT_WRITE : PROT_READ;
  void* address = mmap(nullptr, size, access, MAP_SHARED, descriptor, 0);
  if (address == MAP_FAILED) {
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
  using Mapping = std::pair<void*, size_t>;
  nb::capsule owner(new Mapping(address, size), [](void* old) noexcept {
    const std::unique_ptr<Mapping> mapping(static_cast<Mapping*>(old));
    munmap(mapping->first, mapping->second);
  });
  if (writable) return nb::cast(nb::ndarray<nb::numpy, uint8_t>(address, {size}, owner));
  return nb::cast(nb::ndarray<nb::numpy, const uint8_t>(address, {size}, owner));
}

}  // namespace

void bind_storage(nb::module_& module) {
  module.def("crc32c", [](nb::handle object) {
    const Buffer data(object);
    GilRelease released(data.size() > 1 << 16);
    return crc32c(data.span());
  });
  module.def("crc32c_of_each", [](const Spans& spans) {
    std::vector<int64_t> sums;
    GilRelease released(spans.bytes() > 1 << 16);
    for (const Span& item : spans.items) sums.push_back(crc32c(item));
    released.end();
    return to_array(std::move(sums));
  });
  module.def("frame_record", [](nb::handle object) {
    const Buffer payload(object);
    nb::bytes frame = blank_bytes(payload.size() + kFrameOverhead);
    GilRelease released(payload.size() > 1 << 16);
    write_frame(payload.span(), contents(frame));
    released.end();
    return frame;
  });
  module.def("find_frames", [](nb::handle object, uint32_t start, uint32_t max_payload) {
    const Buffer block(object);
    std::vector<int64_t> bounds{start};
    GilRelease released(block.size() > 1 << 12);
    const char* problem = find_frames(block.span(), start, max_payload, bounds);
    released.end();
    return std::pair(to_array(std::move(bounds)), std::string(problem ? problem : ""));
  });
  module.def("next_header", [](nb::handle object) {
    const Buffer block(object);
    WithoutGil released;
    return next_header(block.span());
  });
  module.def("checked_payloads", [](const Spans& frames) {
    Spans payloads{{}, frames.owner};
    WithoutGil released;
    payloads.items = checked_payloads(frames.items, 0, SIZE_MAX);
    return payloads;
  });
  module.def("frame_feed", [](const Records& records) {
    return Feed{records.size(), [records](const Feed::Visit& visit) {
                  const Spans frames = records.spans();
                  for (size_t first = 0; first < frames.items.size();) {
                    const auto some = checked_payloads(frames.items, first, Feed::kBytesAtOnce);
                    std::vector<int64_t> rows(some.size());
                    for (int64_t& row : rows) row = static_cast<int64_t>(first++);
                    visit(some, rows);
                  }
                }};
  });
  module.def("map_file", map_file);

  nb::class_<FileTable>(module, "FileTable")
      .def("__init__",
           [](FileTable* self, size_t count) { (new (self) FileTable)->files.resize(count); })
      .def("set", &FileTable::set)
      .def("read", &FileTable::read)
      .def("read_rows", &FileTable::read_rows)
      .def("read_boxes", &FileTable::read_boxes)
      .def("read_one", &FileTable::read_one)
      .def("payloads", &FileTable::payloads)
      .def("feed", &FileTable::feed, nb::keep_alive<0, 1>(), nb::keep_alive<0, 2>());
  nb::class_<Feed>(module, "Feed").def("__len__", [](const Feed& feed) { return feed.size; });
  nb::class_<OffsetTable>(module, "OffsetTable")
      .def("__init__",
           [](OffsetTable* self, size_t count) { (new (self) OffsetTable)->offsets.resize(count); })
      .def("set",
           [](OffsetTable& table, size_t file, nb::handle offsets) {
             table.offsets.at(file) = std::make_shared<Buffer>(offsets);
           })
      .def("total_size", &OffsetTable::total_size)
      .def("starts", &OffsetTable::starts)
      .def("values", &OffsetTable::values);
}

}  // namespace tfbridge
