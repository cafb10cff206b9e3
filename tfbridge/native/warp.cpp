#include "warp.h"

#include <algorithm>
#include <cmath>
#include <random>

namespace tfbridge {
namespace {

// -1 for the fill.
int64_t source_of(int64_t at, int64_t length, Border border) {
  if (at >= 0 && at < length) return at;
  if (border == Border::kConstant) return -1;
  if (border == Border::kEdge || length == 1) return std::clamp<int64_t>(at, 0, length - 1);
  const int64_t repeats_edge = border == Border::kSymmetric,
                period = 2 * (length - 1 + repeats_edge);
  at = (at % period + period) % period;
  return at < length ? at : period - at - repeats_edge;
}

template <class From>
float* copy_pixel(const Image& image, int64_t y, int64_t x, float* to) {
  const uint8_t* pixel = image.at(y, x);
  for (int64_t c = 0; c < image.channels; ++c) *to++ = value_at<From>(pixel, c);
  return to;
}

template <class From>
float* blend_pixel(const Image& image, double y, double x, float* to) {
  const double top = std::floor(y - 0.5), left = std::floor(x - 0.5);
  const float down = y - 0.5 - top, across = x - 0.5 - left;
  const auto corner = [&](int below, int right) {
    return image.at(std::clamp<int64_t>(top + below, 0, image.height - 1),
                    std::clamp<int64_t>(left + right, 0, image.width - 1));
  };
  const uint8_t* corners[] = {corner(0, 0), corner(0, 1), corner(1, 0), corner(1, 1)};
  for (int64_t c = 0; c < image.channels; ++c) {
    const auto along = [&](int first) {
      const float value = value_at<From>(corners[first], c);
      return value + (value_at<From>(corners[first + 1], c) - value) * across;
    };
    *to++ = along(0) + (along(2) - along(0)) * down;
  }
  return to;
}

}  // namespace

void pad(const Image& image, int64_t top, int64_t left, Border border, const float* fill,
         const Output& out) {
  with_types(image, out, [&](auto from, auto) {
    float* to = reinterpret_cast<float*>(out.data);
    for (int64_t row = 0; row < out.height; ++row) {
      const int64_t y = source_of(row - top, image.height, border);
      for (int64_t column = 0; column < out.width; ++column) {
        const int64_t x = source_of(column - left, image.width, border);
        to = x < 0 || y < 0 ? std::copy_n(fill, image.channels, to)
                            : copy_pixel<decltype(from)>(image, y, x, to);
      }
    }
  });
}

void warp(const Image& image, const double* inverse, bool bilinear, const float* fill,
          const Output& out) {
  with_types(image, out, [&](auto from, auto) {
    using From = decltype(from);
    float* to = reinterpret_cast<float*>(out.data);
    for (int64_t row = 0; row < out.height; ++row) {
      const double first_x = inverse[1] * (row + 0.5) + inverse[2];
      const double first_y = inverse[4] * (row + 0.5) + inverse[5];
      for (int64_t column = 0; column < out.width; ++column) {
        const double x = inverse[0] * (column + 0.5) + first_x;
        const double y = inverse[3] * (column + 0.5) + first_y;
        if (!(x >= 0 && x < image.width && y >= 0 && y < image.height)) {
          to = std::copy_n(fill, image.channels, to);
        } else {
          to = bilinear ? blend_pixel<From>(image, y, x, to) : copy_pixel<From>(image, y, x, to);
        }
      }
    }
  });
}

void erase(float* values, const Image& image, const Window& box, const float* fill, uint64_t seed) {
  // std::normal_distribution differs between standard libraries.
  std::mt19937 words(seed);
  const auto uniform = [&] { return (static_cast<float>(words() >> 9) + 0.5f) / (1 << 23); };
  const auto normal = [&] {
    const float radius = std::sqrt(-2 * std::log(uniform()));
    return radius * std::cos(6.2831853f * uniform());
  };
  const int64_t channels = image.channels;
  for (int64_t y = box.top; y < box.top + box.height; ++y) {
    float* to = values + (y * image.width + box.left) * channels;
    for (int64_t x = 0; x < box.width; ++x) {
      for (int64_t c = 0; c < channels; ++c) *to++ = fill ? fill[c] : normal();
    }
  }
}

}  // namespace tfbridge
