// Runs a list of image ops on one image. Arithmetic is float32. For TensorFlow's ops it is in
// TensorFlow's order of operations, so results match bit for bit.
#pragma once

#include <vector>

#include "base.h"

namespace tfbridge {

// A window on uint8 or float32 pixels. Strides count values and may be negative, so crops, flips
// and quarter turns move no data.
struct Image {
  const uint8_t* data;
  bool is_float;
  int64_t height, width, channels;
  int64_t row_stride, pixel_stride;

  static Image dense(const void* data, bool is_float, int64_t height, int64_t width,
                     int64_t channels) {
    const auto* bytes = static_cast<const uint8_t*>(data);
    return {bytes, is_float, height, width, channels, width * channels, channels};
  }
  int64_t values() const { return height * width * channels; }
  int64_t item_size() const { return is_float ? 4 : 1; }
  const uint8_t* at(int64_t y, int64_t x) const {
    return data + (y * row_stride + x * pixel_stride) * item_size();
  }
};

// Keep in step with vision/program.py.
enum class Op {
  kCrop,
  kResize,
  kFlip,
  kRot90,
  kPad,
  kWarp,
  kGrayscale,
  kNothing,  // from here on, they work in place
  kBrightness,
  kContrast,
  kStandardize,
  kNormalize,
  kErase,
  kScale,  // from here on, they work on planes
  kGreyContrast,
  kSaturation,
  kHue,
  kSolarize,
  kPosterize,
  kAutocontrast,
  kEqualize,
  kSharpness,
  kBlur
};
enum class Method {
  kBilinear,
  kAntialias,
  kNearest,
  kTf1,
  kTf1Nearest,
  kBicubic,
  kPillowBilinear,
  kPillowBicubic
};

struct Step {
  double op, a, b, c, d;
  double more[6];

  Op code() const { return static_cast<Op>(static_cast<int>(op)); }
};

struct Window {
  int64_t top, left, height, width;
};

struct Output {
  uint8_t* data;
  bool is_float;
  int64_t height, width, channels;
  int64_t plane_stride;   // values from one channel to the next; 0 for channels last
  bool streamed = false;  // too large for the cache, and not read again soon
};

// Working memory, reused from image to image.
struct Canvases {
  std::vector<float> buffers[2];
  std::vector<float> terms, planes;
};

// A Normalize that directly follows a resize, applied to each row before it is stored.
struct Scaling {
  const float* scales = nullptr;  // one for each value of a row
  const float* shifts = nullptr;
};

// Throws std::invalid_argument if a step does not fit the image, or the result does not fit `out`.
void transform_image(Image image, const Step* steps, size_t count,
                     const std::vector<float>& constants, const Output& out, Canvases& canvases);

// Writes a dense result, left to right or `mirrored`. uint8 is rounded as `to_byte` does. Only the
// two bilinear methods take a `scaling`.
void resize(const Image& image, Method method, bool mirrored, Scaling scaling, const Output& out);

// Writes the part, of the output's size and at the window's corner, of the image resized to the
// window's size. Without `in_bytes`, it computes as Pillow does for floats.
void resize_as_pillow(const Image& image, bool cubic, bool in_bytes, const Window& window,
                      const Output& out);

// Writes an image of the output's size in the output's type and layout.
void store(const Image& image, const Output& out);

// Rounds to the nearest level, ties to even: adding 2^23 leaves the integer in the low bits.
inline uint8_t to_byte(float value) {
  value = value > 0.f ? value : 0.f;
  value = (value < 255.f ? value : 255.f) + 8388608.f;
  return static_cast<uint8_t>(load<uint32_t>(reinterpret_cast<const uint8_t*>(&value)));
}

template <class To, class From>
To convert(From value) {
  if constexpr (sizeof(To) == 1 && sizeof(From) == 4) {
    return to_byte(value);
  } else {
    return static_cast<To>(value);
  }
}

// Calls visit(from, to) with zeros of the image's and the output's value types.
template <class Visit>
void with_types(const Image& image, const Output& out, Visit&& visit) {
  if (image.is_float) return out.is_float ? visit(0.f, 0.f) : visit(0.f, uint8_t{});
  return out.is_float ? visit(uint8_t{}, 0.f) : visit(uint8_t{}, uint8_t{});
}

// Records put floats at any address, so pixels are read without assuming alignment.
template <class T>
T value_at(const uint8_t* row, int64_t index) {
  return load<T>(row + index * static_cast<int64_t>(sizeof(T)));
}

}  // namespace tfbridge
