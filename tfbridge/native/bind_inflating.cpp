// Calls libdeflate, whose Python package can only inflate one stream at a time, into fresh memory.
#include "bind_shelf.h"
#include "library.h"

namespace tfbridge {
namespace {

class Inflater {
 public:
  explicit Inflater(const nb::bytes& path) {
    const Library library(path.c_str());
    library.bind(make_, "libdeflate_alloc_decompressor");
    library.bind(free_, "libdeflate_free_decompressor");
    library.bind(inflate_, "libdeflate_zlib_decompress");
  }

  // An array for each zlib stream, or None if that does not hold exactly its size.
  nb::list inflate(const Spans& streams, const Integers& sizes) const {
    const size_t count = streams.items.size();
    expect(sizes.size() == count, "the lengths differ");
    std::vector<Records> contents(count);
    {
      WithoutGil released;
      const std::unique_ptr<void, void (*)(void*)> state(make_(), free_);
      if (!state) throw std::bad_alloc();
      for (size_t i = 0; i < count; ++i) {
        expect(sizes(i) >= 0, "a size is negative");
        const Records own(Shelf::get().take({static_cast<size_t>(sizes(i))}));
        const Span from = streams.items[i];
        if (!inflate_(state.get(), from.data, from.size, own.at(0)->data, sizes(i), nullptr)) {
          contents[i] = own;
        }
      }
    }
    nb::list arrays;
    for (const Records& own : contents) arrays.append(own.size() ? array_of(own) : nb::none());
    return arrays;
  }

 private:
  static nb::object array_of(const Records& own) {
    const nb::capsule owner(new Records(own),
                            [](void* old) noexcept { delete static_cast<Records*>(old); });
    return nb::cast(nb::ndarray<nb::numpy, uint8_t>(own.at(0)->data, {own.at(0)->size}, owner));
  }

  void* (*make_)();
  void (*free_)(void*);
  int (*inflate_)(void*, const void*, size_t, void*, size_t, size_t*);
};

}  // namespace

void bind_inflating(nb::module_& module) {
  nb::class_<Inflater>(module, "Inflater")
      .def(nb::init<const nb::bytes&>())
      .def("inflate", &Inflater::inflate);
}

}  // namespace tfbridge
