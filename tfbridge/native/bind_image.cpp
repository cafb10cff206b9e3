#include "bind.h"
#include "image.h"

namespace tfbridge {
namespace {

constexpr size_t kStreamedBytes = 1 << 21;

// One row for each clip: frames, height, width, channels.
using Shapes = nb::ndarray<const int64_t, nb::shape<-1, 4>, nb::c_contig, nb::device::cpu>;
using Steps = nb::ndarray<const double, nb::shape<-1, -1, 5>, nb::c_contig, nb::device::cpu>;

size_t clip_bytes(const Shapes& shapes, size_t row, bool is_float) {
  size_t bytes = is_float ? 4 : 1;
  for (size_t axis = 0; axis < 4; ++axis) {
    expect(shapes(row, axis) >= 0 && !__builtin_mul_overflow(bytes, shapes(row, axis), &bytes),
           "a shape is invalid");
  }
  return bytes;
}

// Results are written one after another.
void transform_clips(const Spans& clips, const Shapes& shapes, bool is_float, const Steps& steps,
                     const std::vector<float>& constants, nb::handle object,
                     const Shapes& out_shapes, bool out_is_float, bool channels_first) {
  const Buffer out(object, true);
  const size_t count = clips.items.size(), length = steps.shape(1);
  expect(shapes.shape(0) == count && steps.shape(0) == count && out_shapes.shape(0) == count,
         "the lengths differ");
  WithoutGil released;
  thread_local Canvases canvases;
  size_t written = 0;
  for (size_t row = 0; row < count; ++row) {
    const size_t in_bytes = clip_bytes(shapes, row, is_float);
    const size_t out_bytes = clip_bytes(out_shapes, row, out_is_float);
    const int64_t frames = shapes(row, 0);
    expect(in_bytes == clips.items[row].size && out_bytes <= out.size() - written &&
               frames == out_shapes(row, 0),
           "a clip does not match its shape");
    const int64_t height = out_shapes(row, 1), width = out_shapes(row, 2);
    for (int64_t frame = 0; frame < frames; ++frame) {
      const Image image = Image::dense(clips.items[row].data + frame * (in_bytes / frames),
                                       is_float, shapes(row, 1), shapes(row, 2), shapes(row, 3));
      const Output to{out.data() + written + frame * (out_bytes / frames),
                      out_is_float,
                      height,
                      width,
                      out_shapes(row, 3),
                      channels_first ? height * width : 0,
                      out.size() >= kStreamedBytes};
      const auto* own = reinterpret_cast<const Step*>(steps.data()) + row * length;
      transform_image(image, own, length, constants, to, canvases);
    }
    written += out_bytes;
  }
  expect(written == out.size(), "the output has another size");
}

}  // namespace

void bind_image(nb::module_& module) { module.def("transform_clips", transform_clips); }

}  // namespace tfbridge
