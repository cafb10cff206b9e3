// How Python objects become the kernels' arguments and results.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <memory>
#include <vector>

#include "base.h"
#include "rows.h"

namespace tfbridge {

namespace nb = nanobind;
using namespace nb::literals;

using Integers = nb::ndarray<const int64_t, nb::ndim<1>, nb::device::cpu>;
using WithoutGil = nb::gil_scoped_release;

// Taking the GIL back can mean a wait, so short work keeps it.
class GilRelease {
 public:
  explicit GilRelease(bool worthwhile) : state_(worthwhile ? PyEval_SaveThread() : nullptr) {}
  GilRelease(const GilRelease&) = delete;
  ~GilRelease() { end(); }

  void end() noexcept {
    if (state_) PyEval_RestoreThread(state_);
    state_ = nullptr;
  }

 private:
  PyThreadState* state_;
};

inline void expect(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

// Holds a contiguous Python buffer in place.
class Buffer {
 public:
  explicit Buffer(nb::handle object, bool writable = false) {
    if (PyObject_GetBuffer(object.ptr(), &view_, writable ? PyBUF_WRITABLE : PyBUF_SIMPLE) != 0) {
      throw nb::python_error();
    }
  }
  Buffer(Buffer&& other) noexcept : view_(other.view_) { other.view_.obj = nullptr; }
  ~Buffer() { PyBuffer_Release(&view_); }

  uint8_t* data() const { return static_cast<uint8_t*>(view_.buf); }
  size_t size() const { return static_cast<size_t>(view_.len); }
  Span span() const { return {data(), size()}; }

 private:
  Py_buffer view_;
};

// Holds arrays of `count` rows each in place.
struct DenseColumns {
  DenseColumns(const nb::list& arrays, size_t count, bool writable) {
    buffers.reserve(arrays.size());
    for (nb::handle array : arrays) {
      const Buffer& buffer = buffers.emplace_back(array, writable);
      columns.push_back({buffer.data(), count ? buffer.size() / count : 0});
      expect(columns.back().width * count == buffer.size(), "an array has another size");
      width += columns.back().width;
    }
  }

  std::vector<Buffer> buffers;
  std::vector<Dense> columns;
  size_t width = 0;  // of a whole row
};

// Many byte strings, without a Python object for each.
struct Spans {
  std::vector<Span> items;
  std::shared_ptr<void> owner;  // keeps their memory alive; released only under the GIL

  size_t bytes() const {
    size_t total = 0;
    for (const Span& item : items) total += item.size;
    return total;
  }
};

// Checked payloads, a few at a time, so that each is parsed while it is in the processor's cache.
struct Feed {
  static constexpr size_t kBytesAtOnce = 1 << 18;

  using Visit = std::function<void(const std::vector<Span>&, const std::vector<int64_t>& rows)>;

  size_t size;
  std::function<void(const Visit&)> run;  // needs no GIL, and goes in any order
};

void copy_each(const Spans& spans, const std::vector<uint8_t*>& targets);

template <class T>
nb::ndarray<nb::numpy, T, nb::ndim<1>> to_array(std::vector<T> values) {
  values.reserve(1);  // NumPy wants a real address even for no values
  auto* kept = new std::vector<T>(std::move(values));
  nb::capsule owner(kept, [](void* old) noexcept { delete static_cast<std::vector<T>*>(old); });
  return {kept->data(), {kept->size()}, owner};
}

inline nb::bytes to_bytes(Span span) { return nb::bytes(span.data, span.size); }

// New bytes whose contents the caller is about to write.
inline nb::bytes blank_bytes(size_t size) {
  PyObject* made = PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size));
  if (!made) throw nb::python_error();
  return nb::steal<nb::bytes>(made);
}

inline uint8_t* contents(nb::handle bytes) {
  return reinterpret_cast<uint8_t*>(PyBytes_AS_STRING(bytes.ptr()));
}

void bind_spans(nb::module_& module);
void bind_records(nb::module_& module);
void bind_storage(nb::module_& module);
void bind_parsing(nb::module_& module);
void bind_random(nb::module_& module);
void bind_sequences(nb::module_& module);
void bind_image(nb::module_& module);
void bind_decoding(nb::module_& module);
void bind_inflating(nb::module_& module);
void bind_clocks(nb::module_& module);

}  // namespace tfbridge
