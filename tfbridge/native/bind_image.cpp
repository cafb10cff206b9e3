#include "bind.h"
#include "image.h"

namespace tfbridge {
namespace {

// One row for each clip: frames, height, width, channels.
using Shapes = nb::ndarray<const int64_t, nb::shape<-1, 4>, nb::c_contig, nb::device::cpu>;
using Steps = nb::ndarray<const double, nb::shape<-1, -1, sizeof(Step) / sizeof(double)>,
                          nb::c_contig, nb::device::cpu>;

size_t clip_bytes(const Shapes& shapes, size_t row, bool is_float) {
  size_t bytes = is_float ? 4 : 1;
  for (size_t axis = 0; axis < 4; ++axis) {
    expect(shapes(row, axis) >= 0 && !__builtin_mul_overflow(bytes, shapes(row, axis), &bytes),
           "a shape is invalid");
  }
  return bytes;
}

// A program for each clip of a batch. The results lie one after another.
class Transformer {
 public:
  Transformer(Shapes shapes, bool is_float, Steps steps, std::vector<float> constants,
              Shapes out_shapes, bool out_is_float, bool channels_first)
      : shapes_(shapes),
        out_shapes_(out_shapes),
        steps_(steps),
        constants_(std::move(constants)),
        is_float_(is_float),
        out_is_float_(out_is_float),
        channels_first_(channels_first) {
    const size_t count = shapes.shape(0);
    expect(steps.shape(0) == count && out_shapes.shape(0) == count, "the lengths differ");
    for (size_t row = 0, end = 0; row < count; ++row) {
      expect(!__builtin_add_overflow(end, clip_bytes(out_shapes, row, out_is_float), &end),
             "a shape is invalid");
      starts_.push_back(end);
    }
  }

  void run(const Spans& clips, nb::handle object) const {
    const Buffer out(object, true);
    expect(clips.items.size() == shapes_.shape(0), "the lengths differ");
    expect(out.size() == starts_.back(), "the output has another size");
    WithoutGil released;
    for (size_t row = 0; row < clips.items.size(); ++row) {
      transform(row, clips.items[row], out.data(), out.size() >= kStreamedBytes);
    }
  }

  void run_row(size_t row, nb::handle clip, nb::handle object) const {
    const Buffer pixels(clip), out(object, true);
    expect(row < shapes_.shape(0), "there is no such row");
    expect(out.size() == starts_.back(), "the output has another size");
    WithoutGil released;
    transform(row, pixels.span(), out.data(), false);
  }

 private:
  void transform(size_t row, Span clip, uint8_t* out, bool streamed) const {
    const size_t out_bytes = starts_[row + 1] - starts_[row], length = steps_.shape(1);
    const int64_t frames = shapes_(row, 0);
    expect(clip.size == clip_bytes(shapes_, row, is_float_) && frames == out_shapes_(row, 0) &&
               out_bytes == clip_bytes(out_shapes_, row, out_is_float_),
           "a clip does not match its shape");
    const int64_t height = out_shapes_(row, 1), width = out_shapes_(row, 2);
    const auto* steps = reinterpret_cast<const Step*>(steps_.data()) + row * length;
    thread_local Canvases canvases;
    for (int64_t frame = 0; frame < frames; ++frame) {
      const Image image = Image::dense(clip.data + frame * (clip.size / frames), is_float_,
                                       shapes_(row, 1), shapes_(row, 2), shapes_(row, 3));
      const Output to{out + starts_[row] + frame * (out_bytes / frames),
                      out_is_float_,
                      height,
                      width,
                      out_shapes_(row, 3),
                      channels_first_ ? height * width : 0,
                      streamed};
      transform_image(image, steps, length, constants_, to, canvases);
    }
  }

  Shapes shapes_, out_shapes_;
  Steps steps_;
  std::vector<float> constants_;
  bool is_float_, out_is_float_, channels_first_;
  std::vector<size_t> starts_{0};
};

}  // namespace

void bind_image(nb::module_& module) {
  nb::class_<Transformer>(module, "Transformer")
      .def(nb::init<Shapes, bool, Steps, std::vector<float>, Shapes, bool, bool>())
      .def("run", &Transformer::run)
      .def("run_row", &Transformer::run_row);
}

}  // namespace tfbridge
