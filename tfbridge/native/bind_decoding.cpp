#include <dlfcn.h>

#include "bind.h"
#include "jpeg.h"
#include "png.h"

namespace tfbridge {
namespace {

// The search covers what the library links to, and no other libjpeg in the process.
void open_decoder(JpegDecoder* self, const nb::bytes& path) {
  void* const library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (!library) throw std::runtime_error(dlerror());
  new (self) JpegDecoder([&](const char* name) { return dlsym(library, name); });
}

auto read_header(const JpegDecoder& decoder, nb::handle data) {
  const JpegHeader found = decoder.header(Buffer(data).span());
  return std::tuple(found.height, found.width, found.components, found.precision, found.adobe,
                    found.size);
}

void decode(const JpegDecoder& decoder, nb::handle object, nb::handle target,
            std::tuple<uint16_t, uint16_t, uint8_t> shape, uint32_t top, uint32_t left,
            uint32_t reduction, bool accurate) {
  const Buffer data(object), out(target, true);
  const auto [height, width, channels] = shape;
  expect(out.size() == size_t{height} * width * channels, "the output has another size");
  expect(reduction == 1 || reduction == 2 || reduction == 4 || reduction == 8,
         "the reduction must be 1, 2, 4 or 8");
  WithoutGil released;
  decoder.decode(data.span(), {top, left, height, width, reduction}, channels, accurate,
                 out.data());
}

bool unfilter(nb::handle object, nb::handle target, size_t row_bytes, size_t pixel_bytes) {
  const Buffer filtered(object), out(target, true);
  expect(pixel_bytes && row_bytes && row_bytes % pixel_bytes == 0, "a row must be whole pixels");
  const size_t height = out.size() / row_bytes;
  expect(height && out.size() % row_bytes == 0 && filtered.size() == out.size() + height,
         "the output has another size");
  const GilRelease released(out.size() >= 1 << 14);
  return unfilter_png(filtered.data(), height, row_bytes, pixel_bytes, out.data());
}

}  // namespace

void bind_decoding(nb::module_& module) {
  nb::class_<JpegDecoder>(module, "JpegDecoder")
      .def("__init__", open_decoder)
      .def("header", read_header)
      .def("decode", decode);
  module.def("unfilter_png", unfilter);
}

}  // namespace tfbridge
