#include <sys/mman.h>

#include "bind.h"
#include "crc32c.h"
#include "files.h"
#include "framing.h"

namespace tfbridge {
namespace {

void check_frame(const Range& range) {
  checked_payload({range.out, static_cast<size_t>(range.size)}, range.row);
}

// Entries are set once, under the GIL, before any call reads them.
struct FileTable {
  std::vector<File> files;
  std::shared_ptr<BlockCache> cache = std::make_shared<BlockCache>();

  void set(size_t index, const nb::bytes& path, int descriptor, int64_t size, int64_t modified_ns) {
    files.at(index) = {{path.c_str(), path.size()}, descriptor, size, modified_ns};
  }

  void read(const Integers& indexes, const Integers& starts, const Integers& offsets,
            nb::handle object, bool frames) const {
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
    read_ranges(files, *cache, std::move(ranges), frames ? check_frame : nullptr);
  }
};

struct OffsetTable {
  std::vector<std::shared_ptr<Buffer>> offsets;

  auto locate(const Integers& files, const Integers& records) const {
    expect(files.size() == records.size(), "the lengths differ");
    std::vector<int64_t> starts(files.size()), packed(files.size() + 1);
    GilRelease released(files.size() > 256);
    for (size_t i = 0; i < files.size(); ++i) {
      const Buffer* index = offsets.at(files(i)).get();
      expect(index && records(i) >= 0 && static_cast<size_t>(records(i)) + 1 < index->size() / 8,
             "a record is not in the index");
      const uint8_t* entry = index->data() + 8 * records(i);
      starts[i] = load<int64_t>(entry);
      packed[i + 1] = packed[i] + load<int64_t>(entry + 8) - starts[i];
    }
    released.end();
    return std::pair(to_array(std::move(starts)), to_array(std::move(packed)));
  }
};

// Python's own mmap keeps a descriptor open for each mapping.
auto map_file(int descriptor, size_t size) {
  void* address = mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor, 0);
  if (address == MAP_FAILED) {
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
  using Mapping = std::pair<void*, size_t>;
  nb::capsule owner(new Mapping(address, size), [](void* old) noexcept {
    const std::unique_ptr<Mapping> mapping(static_cast<Mapping*>(old));
    munmap(mapping->first, mapping->second);
  });
  return nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>>(address, {size}, owner);
}

}  // namespace

void bind_storage(nb::module_& module) {
  module.def("crc32c", [](nb::handle object) {
    const Buffer data(object);
    GilRelease released(data.size() > 1 << 16);
    return crc32c(data.span());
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
    Spans payloads{std::vector<Span>(frames.items.size()), frames.owner};
    WithoutGil released;
    for (size_t i = 0; i < frames.items.size(); ++i) {
      payloads.items[i] = checked_payload(frames.items[i], static_cast<int64_t>(i));
    }
    return payloads;
  });
  module.def("map_file", map_file);

  nb::class_<FileTable>(module, "FileTable")
      .def("__init__",
           [](FileTable* self, size_t count) { (new (self) FileTable)->files.resize(count); })
      .def("set", &FileTable::set)
      .def("read", &FileTable::read);
  nb::class_<OffsetTable>(module, "OffsetTable")
      .def("__init__",
           [](OffsetTable* self, size_t count) { (new (self) OffsetTable)->offsets.resize(count); })
      .def("set",
           [](OffsetTable& table, size_t file, nb::handle offsets) {
             table.offsets.at(file) = std::make_shared<Buffer>(offsets);
           })
      .def("locate", &OffsetTable::locate);
}

}  // namespace tfbridge
