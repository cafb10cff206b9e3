// Records that wait in a buffer. As `bytes`, each would cost a trip through malloc's slow paths,
// and a cache miss whenever its reference count changed.
#include <algorithm>

#include "bind.h"

namespace tfbridge {
namespace {

// Keeps released memory by size, for the next records. The GIL guards this.
class Shelf {
 public:
  Shelf() = default;
  Shelf(const Shelf&) = delete;
  ~Shelf() {
    for (const auto& spares : spares_) std::for_each(spares.begin(), spares.end(), PyMem_RawFree);
  }

  uint8_t* take(size_t size) {
    const auto [place, capacity] = size_class(size);
    if (spares_[place].empty()) {
      void* const made = PyMem_RawMalloc(capacity);
      if (!made) throw std::bad_alloc();
      return static_cast<uint8_t*>(made);
    }
    uint8_t* const spare = spares_[place].back();
    spares_[place].pop_back();
    spare_bytes_ -= capacity;
    return spare;
  }

  void give_back(uint8_t* data, size_t size) noexcept {
    const auto [place, capacity] = size_class(size);
    if (spare_bytes_ + capacity > kMostSpareBytes) return PyMem_RawFree(data);
    try {
      spares_[place].push_back(data);
      spare_bytes_ += capacity;
    } catch (const std::bad_alloc&) {
      PyMem_RawFree(data);
    }
  }

 private:
  static constexpr size_t kMostSpareBytes = 1 << 24;

  // Sixteen capacities for each power of two.
  static std::pair<size_t, size_t> size_class(size_t size) {
    const size_t last = std::max<size_t>(size, 32) - 1;
    const size_t shift = 59 - __builtin_clzll(last), steps = last >> shift;
    return {16 * shift + steps - 16, (steps + 1) << shift};
  }

  std::vector<uint8_t*> spares_[16 * 60];
  size_t spare_bytes_ = 0;
};

struct Shelved {
  PyObject object;
  PyObject* shelf;
  uint8_t* data;
  size_t size;
};

void release(PyObject* object) {
  const Shelved held = *reinterpret_cast<Shelved*>(object);
  PyObject_Free(object);
  if (held.data) nb::inst_ptr<Shelf>(held.shelf)->give_back(held.data, held.size);
  Py_DECREF(held.shelf);
  Py_DECREF(held.object.ob_type);
}

int view(PyObject* object, Py_buffer* out, int flags) {
  const Shelved& held = *reinterpret_cast<Shelved*>(object);
  return PyBuffer_FillInfo(out, object, held.data, static_cast<Py_ssize_t>(held.size), 1, flags);
}

nb::list hold(PyTypeObject* type, Shelf& shelf, const Spans& spans) {
  const nb::object owner = nb::find(shelf);
  nb::list list;
  std::vector<uint8_t*> targets;
  for (const Span& item : spans.items) {
    Shelved* const held = PyObject_New(Shelved, type);
    if (!held) throw nb::python_error();
    held->shelf = owner.inc_ref().ptr(), held->data = nullptr, held->size = item.size;
    list.append(nb::steal(&held->object));
    targets.push_back(held->data = shelf.take(item.size));
  }
  copy_each(spans, targets);
  return list;
}

}  // namespace

void bind_held(nb::module_& module) {
  static PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(release)},
                                {Py_bf_getbuffer, reinterpret_cast<void*>(view)},
                                {0, nullptr}};
  static PyType_Spec spec{"tfbridge.native._kernels.Shelved", sizeof(Shelved), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  auto* const type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  if (!type) throw nb::python_error();
  nb::class_<Shelf>(module, "Shelf")
      .def(nb::init<>())
      .def("hold", [type](Shelf& shelf, const Spans& spans) { return hold(type, shelf, spans); });
}

}  // namespace tfbridge
