#include <algorithm>
#include <cmath>

#include "guarded.h"
#include "image.h"

namespace tfbridge {
namespace {

float pixel(const Image& image, int64_t y, int64_t x, int64_t c) {
  y = std::clamp<int64_t>(y, 0, image.height - 1);
  x = std::clamp<int64_t>(x, 0, image.width - 1);
  return image.is_float ? value_at<float>(image.at(y, x), c) : image.at(y, x)[c];
}

// A mean under a triangle, in double precision.
float plain_antialias(const Image& image, float y, float x, float tall, float wide, int64_t c) {
  double sum = 0, total = 0;
  for (int64_t i = 0; i < image.height; ++i) {
    const double down = 1 - std::abs(i + 0.5 - y) / std::max(tall, 1.f);
    for (int64_t j = 0; down > 0 && j < image.width; ++j) {
      const double across = 1 - std::abs(j + 0.5 - x) / std::max(wide, 1.f);
      if (across > 0) sum += down * across * pixel(image, i, j, c), total += down * across;
    }
  }
  return sum / total;
}

// One value, as TensorFlow's kernels define it.
float plain_resize(const Image& image, Method method, const Output& out, int64_t row,
                   int64_t column, int64_t c) {
  const float tall = static_cast<float>(image.height) / out.height;
  const float wide = static_cast<float>(image.width) / out.width;
  const float half = method == Method::kTf1 || method == Method::kTf1Nearest ? 0.f : 0.5f;
  float y = (row + half) * tall, x = (column + half) * wide;
  if (method == Method::kAntialias) return plain_antialias(image, y, x, tall, wide, c);
  if (method == Method::kNearest || method == Method::kTf1Nearest) return pixel(image, y, x, c);
  y -= half, x -= half;
  const auto across = [&](int64_t at) {
    const float left = pixel(image, at, std::floor(x), c);
    return left + (pixel(image, at, std::ceil(x), c) - left) * (x - std::floor(x));
  };
  const float top = across(std::floor(y));
  return top + (across(std::ceil(y)) - top) * (y - std::floor(y));
}

// The same memory after flips and a quarter turn.
Image turned(Draws& draws, Image image) {
  if (draws.one_in(3)) image.data = image.at(0, image.width - 1), image.pixel_stride *= -1;
  if (draws.one_in(3)) image.data = image.at(image.height - 1, 0), image.row_stride *= -1;
  if (draws.one_in(5)) {
    std::swap(image.height, image.width);
    std::swap(image.row_stride, image.pixel_stride);
  }
  return image;
}

void check_one_resize(Draws& draws, Method method, Side side) {
  const int64_t height = 1 + draws.below(7), width = 1 + draws.below(draws.one_in(3) ? 150 : 24);
  const int64_t channels = 1 + draws.below(5);
  const bool from_float = draws.one_in(4), to_float = draws.one_in(2), mirrored = draws.one_in(2);
  Bytes values = draws.bytes(height * width * channels);
  if (from_float) {
    Bytes floats;
    for (const uint8_t value : values) floats += bytes_of(value * 1.25f - 20);
    values = floats;
  }
  const Guarded input(values, side);
  const Image image =
      turned(draws, Image::dense(input.data(), from_float, height, width, channels));

  // Streaming needs whole vectors in a row.
  const int64_t rows = 1 + draws.below(6), columns = draws.one_in(4) ? 16 : 1 + draws.below(40);
  const int64_t length = columns * channels;
  const Guarded output(rows * length * (to_float ? 4 : 1), side);
  const Output out{output.data(), to_float, rows, columns, channels, 0, draws.one_in(2)};

  const Guarded scales(4 * length, side), shifts(4 * length, side);
  Scaling scaling;
  if ((method == Method::kBilinear || method == Method::kTf1) && draws.one_in(2)) {
    for (int64_t i = 0; i < length; ++i) {
      reinterpret_cast<float*>(scales.data())[i] = draws.below(200) / 100.f;
      reinterpret_cast<float*>(shifts.data())[i] = draws.below(200) / 7.f;
    }
    scaling = {reinterpret_cast<float*>(scales.data()), reinterpret_cast<float*>(shifts.data())};
  }

  resize(image, method, mirrored, scaling, out);

  const float tolerance = method != Method::kAntialias ? 0 : to_float ? 0.02f : 1;
  for (int64_t i = 0; i < rows * length; ++i) {
    const int64_t along = i % length, x = along / channels;
    float expected =
        plain_resize(image, method, out, i / length, mirrored ? columns - 1 - x : x, i % channels);
    if (scaling.scales) expected = expected * scaling.scales[along] - scaling.shifts[along];
    if (!to_float) expected = std::nearbyint(std::clamp(expected, 0.f, 255.f));
    const float found = to_float ? value_at<float>(out.data, i) : out.data[i];
    CHECK(std::abs(found - expected) <= tolerance);
  }
}

}  // namespace

void check_resizing() {
  Draws draws;
  for (const Side side : {Side::kEnd, Side::kStart}) {
    for (int round = 0; round < 100; ++round) {
      for (const Method method : {Method::kBilinear, Method::kTf1}) {
        check_one_resize(draws, method, side);
      }
    }
    for (int round = 0; round < 20; ++round) {
      for (const Method method : {Method::kAntialias, Method::kNearest, Method::kTf1Nearest}) {
        check_one_resize(draws, method, side);
      }
    }
  }
}

}  // namespace tfbridge
