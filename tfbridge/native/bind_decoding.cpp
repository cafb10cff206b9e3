#include "bind.h"
#include "jpeg.h"
#include "png.h"
#include "sound.h"

namespace tfbridge {
namespace {

void open_decoder(JpegDecoder* self, const nb::bytes& path, bool own_huffman) {
  new (self) JpegDecoder(Library(path.c_str()), own_huffman);
}

auto read_header(const JpegDecoder& decoder, nb::handle data) {
  const JpegHeader found = decoder.header(Buffer(data).span());
  return std::tuple(found.height, found.width, found.components, found.precision, found.adobe,
                    found.size);
}

using Pixels = nb::ndarray<uint8_t, nb::ndim<3>, nb::device::cpu>;

bool decode(const JpegDecoder& decoder, nb::handle object, const Pixels& out, uint32_t top,
            uint32_t left, uint32_t reduction, bool accurate) {
  const Buffer data(object);
  const size_t height = out.shape(0), width = out.shape(1), channels = out.shape(2);
  expect(height < 1 << 16 && width < 1 << 16 && channels <= 4, "the output is too large");
  const auto steps = [&](int axis, size_t least, size_t most) {
    const auto stride = static_cast<size_t>(out.stride(axis));
    return out.shape(axis) < 2 || !out.size() || (least <= stride && stride <= most);
  };
  expect(steps(2, 1, 1) && steps(1, channels, channels) && steps(0, width * channels, INT64_MAX),
         "the output's rows must be contiguous");
  expect(reduction == 1 || reduction == 2 || reduction == 4 || reduction == 8,
         "the reduction must be 1, 2, 4 or 8");
  WithoutGil released;
  return decoder.decode(data.span(), {top, left, uint32_t(height), uint32_t(width), reduction},
                        int(channels), accurate, {out.data(), static_cast<size_t>(out.stride(0))});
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

using Addresses = std::tuple<uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t>;

class HeldSound {
 public:
  HeldSound(Addresses addresses, nb::handle bytes) : bytes_(bytes) {
    const auto [open, seek, read, error, close] = addresses;
    // FLAC and WAV open at once, and the others set a decoder up.
    GilRelease released(bytes_.size() && bytes_.data()[0] != 'f' && bytes_.data()[0] != 'R');
    sound_ = std::make_unique<Sound>(SoundLibrary{open, seek, read, error, close}, bytes_.span());
  }

  std::optional<std::tuple<int64_t, int, int>> header() const {
    if (!sound_->is_open()) return std::nullopt;
    return std::tuple(sound_->header().frames, sound_->header().rate, sound_->header().channels);
  }

  int64_t read(nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu> out) {
    expect(sound_->is_open() && static_cast<int>(out.shape(1)) == sound_->header().channels,
           "the output has other channels");
    WithoutGil released;
    return sound_->read(out.data(), static_cast<int64_t>(out.shape(0)));
  }

 private:
  Buffer bytes_;
  std::unique_ptr<Sound> sound_;
};

}  // namespace

void bind_decoding(nb::module_& module) {
  nb::class_<HeldSound>(module, "Sound")
      .def(nb::init<Addresses, nb::handle>())
      .def("header", &HeldSound::header)
      .def("read", &HeldSound::read, "out"_a.noconvert());
  nb::class_<JpegDecoder>(module, "JpegDecoder")
      .def("__init__", open_decoder, "library"_a, "own_huffman"_a = true)
      .def("header", read_header)
      .def("decode", decode, "data"_a, "out"_a.noconvert(), "top"_a, "left"_a, "reduction"_a,
           "accurate"_a);
  module.def("unfilter_png", unfilter);
}

}  // namespace tfbridge
