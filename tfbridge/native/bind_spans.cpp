#include <algorithm>

#include "bind.h"

namespace tfbridge {
namespace {

Spans from_objects(const nb::list& objects) {
  auto buffers = std::make_shared<std::vector<Buffer>>();
  buffers->reserve(objects.size());
  Spans spans{{}, buffers};
  spans.items.reserve(objects.size());
  for (nb::handle object : objects) spans.items.push_back(buffers->emplace_back(object).span());
  return spans;
}

// Python keeps a str's UTF-8 beside it, so nothing is copied. None unless all are str or bytes.
std::optional<Spans> from_strings(const nb::list& objects) {
  auto kept = std::make_shared<nb::tuple>(objects);
  Spans spans{{}, kept};
  spans.items.reserve(kept->size());
  for (nb::handle object : *kept) {
    Py_ssize_t size = PyBytes_Check(object.ptr()) ? PyBytes_GET_SIZE(object.ptr()) : 0;
    const char* data = PyBytes_Check(object.ptr()) ? PyBytes_AS_STRING(object.ptr())
                       : PyUnicode_Check(object.ptr())
                           ? PyUnicode_AsUTF8AndSize(object.ptr(), &size)
                           : nullptr;
    if (!data) {
      PyErr_Clear();
      return std::nullopt;
    }
    spans.items.push_back({reinterpret_cast<const uint8_t*>(data), static_cast<size_t>(size)});
  }
  return spans;
}

Spans from_offsets(nb::handle object, const Integers& offsets) {
  auto buffer = std::make_shared<Buffer>(object);
  Spans spans{{}, buffer};
  spans.items.reserve(offsets.size());
  for (size_t i = 1; i < offsets.size(); ++i) {
    const int64_t start = offsets(i - 1), stop = offsets(i);
    expect(0 <= start && start <= stop && stop <= static_cast<int64_t>(buffer->size()),
           "an offset lies outside the buffer");
    spans.items.push_back({buffer->data() + start, static_cast<size_t>(stop - start)});
  }
  return spans;
}

Spans joined(const std::vector<Spans>& parts) {
  auto owners = std::make_shared<std::vector<std::shared_ptr<void>>>();
  Spans spans{{}, owners};
  for (const Spans& part : parts) {
    owners->push_back(part.owner);
    spans.items.insert(spans.items.end(), part.items.begin(), part.items.end());
  }
  return spans;
}

Spans take(const Spans& spans, const Integers& rows) {
  Spans taken{std::vector<Span>(rows.size()), spans.owner};
  for (size_t i = 0; i < rows.size(); ++i) taken.items[i] = spans.items.at(rows(i));
  return taken;
}

nb::list copies(const Spans& spans) {
  nb::list list;
  std::vector<uint8_t*> targets;
  for (const Span& item : spans.items) {
    const nb::bytes made = blank_bytes(item.size);
    targets.push_back(contents(made));
    list.append(made);
  }
  copy_each(spans, targets);
  return list;
}

nb::list texts(const Spans& spans) {
  nb::list list;
  for (const Span& item : spans.items) {
    PyObject* text = PyUnicode_DecodeUTF8(reinterpret_cast<const char*>(item.data),
                                          static_cast<Py_ssize_t>(item.size), nullptr);
    if (!text) {
      if (!PyErr_ExceptionMatches(PyExc_UnicodeDecodeError)) throw nb::python_error();
      PyErr_Clear();
      throw Fault{static_cast<int64_t>(list.size()), "utf8"};
    }
    list.append(nb::steal(text));
  }
  return list;
}

void join_into(const Spans& spans, nb::handle object) {
  const Buffer out(object, true);
  expect(spans.bytes() == out.size(), "the output has another size");
  WithoutGil released;
  uint8_t* to = out.data();
  // A smaller result may still be in the last cache when a transform reads it.
  const bool streamed = out.size() >= 4 * kStreamedBytes;
  const Streaming streaming;
  for (const Span& item : spans.items) {
    if (streamed && item.size >= kLeastStreamedRow) {
      streaming.copy(item, to);
    } else if (item.size) {
      std::memcpy(to, item.data, item.size);
    }
    to += item.size;
  }
}

}  // namespace

void copy_each(const Spans& spans, const std::vector<uint8_t*>& targets) {
  GilRelease released(spans.bytes() > 1 << 16);
  for (size_t i = 0; i < targets.size(); ++i) {
    if (spans.items[i].size) std::memcpy(targets[i], spans.items[i].data, spans.items[i].size);
  }
}

void bind_spans(nb::module_& module) {
  nb::class_<Spans>(module, "Spans")
      .def_static("of", from_objects, "objects"_a)
      .def_static("of_strings", from_strings)
      .def_static("cut", from_offsets, "buffer"_a, "offsets"_a)
      .def_static("joined", joined)
      .def("take", take)
      .def("__len__", [](const Spans& spans) { return spans.items.size(); })
      .def("__getitem__", [](const Spans& spans, size_t i) { return to_bytes(spans.items.at(i)); })
      .def("sizes",
           [](const Spans& spans) {
             std::vector<int64_t> sizes;
             sizes.reserve(spans.items.size());
             for (const Span& item : spans.items) sizes.push_back(static_cast<int64_t>(item.size));
             return to_array(std::move(sizes));
           })
      .def("all_of_size",
           [](const Spans& spans, size_t size) {
             const auto fits = [size](const Span& item) { return item.size == size; };
             return std::all_of(spans.items.begin(), spans.items.end(), fits);
           })
      .def("trimmed",
           [](Spans spans, uint32_t front, uint32_t back) {
             for (Span& item : spans.items) {
               expect(item.size >= size_t{front} + back, "a string is too short");
               item = {item.data + front, item.size - front - back};
             }
             return spans;
           })
      .def("heads",
           [](Spans spans, size_t size) {
             for (Span& item : spans.items) {
               expect(item.size >= size, "a string is too short");
               item.size = size;
             }
             return spans;
           })
      .def("parts",
           [](Spans spans, const Integers& starts, const Integers& stops) {
             expect(starts.size() == spans.items.size() && stops.size() == starts.size(),
                    "the lengths differ");
             for (size_t i = 0; i < starts.size(); ++i) {
               Span& item = spans.items[i];
               const size_t start = starts(i), stop = stops(i);
               expect(start <= stop && stop <= item.size, "a string is too short");
               item = {item.data + start, stop - start};
             }
             return spans;
           })
      .def("starting_at",
           [](Spans spans, size_t first) {
             expect(first <= spans.items.size(), "there are fewer strings");
             spans.items.erase(spans.items.begin(), spans.items.begin() + first);
             return spans;
           })
      .def("copies", copies)
      .def("texts", texts)
      .def("join_into", join_into, "out"_a);
}

}  // namespace tfbridge
