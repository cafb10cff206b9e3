#include "retouch.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <stdexcept>

namespace tfbridge {
namespace {

using Three = std::integral_constant<int64_t, 3>;
using Eight = float __attribute__((vector_size(32)));

// Unlike std::min and std::max, these take values, so that loops over them become vectors.
float least(float a, float b) { return a < b ? a : b; }
float most(float a, float b) { return a > b ? a : b; }
float within(float value, float top) { return least(most(value, 0.f), top); }
float grey(float r, float g, float b) { return 0.2989f * r + 0.587f * g + 0.114f * b; }
uint8_t level_of(float value, float white) { return to_byte(value * (255 / white)); }

Eight eight_at(const float* values) {
  return load<Eight>(reinterpret_cast<const uint8_t*>(values));
}

int64_t reflected(int64_t at, int64_t length) {
  return at < 0 ? -at : at < length ? at : 2 * (length - 1) - at;
}

// One side of a Gaussian, from its middle on. Weights that cannot change a float32 are left off.
std::vector<float> half_gaussian(float sigma, int64_t size) {
  std::vector<float> weights{1};
  float total = 1;
  for (int64_t i = 1; i <= size / 2 && i < 5.5f * sigma; ++i) {
    weights.push_back(std::exp(-0.5f * (i / sigma) * (i / sigma)));
    total += 2 * weights.back();
  }
  for (float& weight : weights) weight /= total;
  return weights;
}

// line(j) is the run of values that lies j steps from the middle one.
template <class Line>
void convolve(Line line, const std::vector<float>& half, int64_t length, float* out) {
  vectorized([line, length, out, weights = half.data(), reach = int64_t(half.size())] {
    int64_t i = 0;
    for (; i + 32 <= length; i += 32) {  // four sums at once hide the latency of adding
      Eight sums[4];
      for (int k = 0; k < 4; ++k) sums[k] = weights[0] * eight_at(line(0) + i + 8 * k);
      for (int64_t j = 1; j < reach; ++j) {
        const float *before = line(-j) + i, *after = line(j) + i;
        for (int k = 0; k < 4; ++k) {
          sums[k] += weights[j] * (eight_at(before + 8 * k) + eight_at(after + 8 * k));
        }
      }
      for (int k = 0; k < 4; ++k) std::memcpy(out + i + 8 * k, &sums[k], sizeof(Eight));
    }
    for (; i < length; ++i) {
      float sum = weights[0] * line(0)[i];
      for (int64_t j = 1; j < reach; ++j) sum += weights[j] * (line(-j)[i] + line(j)[i]);
      out[i] = sum;
    }
  });
}

}  // namespace

Planes::Planes(const Image& image, std::vector<float>& memory)
    : height_(image.height), width_(image.width), channels_(image.channels) {
  pixels_ = height_ * width_;
  memory.resize(std::max<size_t>(memory.size(), pixels_ * (channels_ + 1)));
  values_ = memory.data(), spare_ = plane(channels_);
  tfbridge::store(image,
                  {reinterpret_cast<uint8_t*>(values_), true, height_, width_, channels_, pixels_});
}

void Planes::store(const Output& out) const {
  const auto write = [&](auto* data, auto channels) {
    using To = std::remove_pointer_t<decltype(data)>;
    vectorized([data, channels, values = values_, pixels = pixels_] {
      To* __restrict to = data;
      const float* __restrict from = values;
      for (int64_t i = 0; i < pixels; ++i) {
        for (int64_t c = 0; c < channels; ++c)
          to[i * channels + c] = convert<To>(from[c * pixels + i]);
      }
    });
  };
  if (out.plane_stride || channels_ == 1) {
    return tfbridge::store(Image::dense(values_, true, channels_, pixels_, 1),
                           {out.data, out.is_float, channels_, pixels_, 1, 0});
  }
  auto* floats = reinterpret_cast<float*>(out.data);
  if (channels_ == 3) return out.is_float ? write(floats, Three{}) : write(out.data, Three{});
  out.is_float ? write(floats, channels_) : write(out.data, channels_);
}

template <class Change>
void Planes::each_value(Change change) {
  vectorized([change, values = values_, count = pixels_ * channels_] {
    for (int64_t i = 0; i < count; ++i) values[i] = change(values[i]);
  });
}

template <class Change>
void Planes::each_colour(Change change) {
  if (channels_ != 3) return;
  vectorized([change, values = values_, pixels = pixels_] {
    float* __restrict r = values, * __restrict g = r + pixels, * __restrict b = g + pixels;
    for (int64_t i = 0; i < pixels; ++i) change(r[i], g[i], b[i]);
  });
}

void Planes::retouch(const Step& step) {
  const float amount = step.a, white = step.b, rest = 1 - amount;
  switch (step.code()) {
    case Op::kScale:
      return each_value([=](float value) { return within(value * amount, white); });
    case Op::kGreyContrast:
      return each_value([=, base = rest * mean_grey()](float value) {
        return within(value * amount + base, white);
      });
    case Op::kSaturation:
      return each_colour([=](float& r, float& g, float& b) {
        const float base = rest * grey(r, g, b);
        r = within(r * amount + base, white);
        g = within(g * amount + base, white);
        b = within(b * amount + base, white);
      });
    case Op::kHue:
      return turn_hue(amount);
    case Op::kSolarize:
      return each_value([=, from = amount - (white > 1 ? 0.5f : 0.f)](float value) {
        return value >= from ? white - value : value;  // a byte's level reaches half a step down
      });
    case Op::kPosterize:
      return each_value([=, kept = 0xFF00 >> std::clamp<int>(amount, 0, 8)](float value) {
        return (level_of(value, white) & kept) * (white / 255);
      });
    default:
      break;
  }
  for (int64_t c = 0; c < channels_; ++c) {
    switch (step.code()) {
      case Op::kAutocontrast:
        stretch(plane(c), white);
        break;
      case Op::kEqualize:
        equalize(plane(c), white);
        break;
      case Op::kSharpness:
        sharpen(plane(c), amount, white);
        break;
      case Op::kBlur:
        blur(plane(c), amount, step.c, step.d);
        break;
      default:
        throw std::invalid_argument("there is no such op");
    }
  }
}

float Planes::mean_grey() const {
  double means[3] = {};
  for (int64_t row = 0; row < height_ * std::min<int64_t>(channels_, 3); ++row) {
    vectorized([&, values = values_ + row * width_] {
      Eight sums = {};
      int64_t i = 0;
      for (; i + 8 <= width_; i += 8) sums += eight_at(values + i);
      float sum = 0;
      for (; i < width_; ++i) sum += values[i];
      for (int lane = 0; lane < 8; ++lane) sum += sums[lane];
      means[row / height_] += static_cast<double>(sum) / pixels_;
    });
  }
  return channels_ == 3 ? grey(means[0], means[1], means[2]) : means[0];
}

// The greatest and least channel values stay, so only the hue, in sixths of a turn, is needed.
void Planes::turn_hue(float turns) {
  each_colour([shift = 6 * turns](float& r, float& g, float& b) {
    const float red = r, green = g, blue = b;
    const float top = most(red, most(green, blue)), range = top - least(red, least(green, blue));
    const float lead = top == red ? green - blue : top == green ? blue - red : red - green;
    const float hue = lead / most(range, 1e-20f) + (top == red ? 0.f : top == green ? 2.f : 4.f);
    const auto channel = [=](float centre) {
      float away = std::abs(hue + shift - centre);
      away = least(away, std::abs(away - 6));
      return top - range * within(away - 1, 1);
    };
    r = channel(0), g = channel(2), b = channel(4);
  });
}

void Planes::stretch(float* values, float white) {
  const auto [low, high] = std::minmax_element(values, values + pixels_);
  const float bottom = within(*low, white), range = within(*high, white) - bottom;
  if (!(range > 0)) return;
  for (int64_t i = 0; i < pixels_; ++i) {
    values[i] = within((values[i] - bottom) * (white / range), white);
  }
}

// As Pillow does: the pixels of the highest level are left out of the count.
void Planes::equalize(float* values, float white) {
  std::array<int64_t, 256> counts{};
  for (int64_t i = 0; i < pixels_; ++i) ++counts[level_of(values[i], white)];
  const auto highest = std::find_if(counts.rbegin(), counts.rend(), [](int64_t n) { return n; });
  const int64_t each = (pixels_ - *highest) / 255;
  if (!each) return;
  std::array<float, 256> table;
  for (int64_t level = 0, below = each / 2; level < 256; below += counts[level++]) {
    table[level] = std::min<int64_t>(below / each, 255) * (white / 255);
  }
  for (int64_t i = 0; i < pixels_; ++i) values[i] = table[level_of(values[i], white)];
}

// Moves away from a smoothed copy, whose middle pixel counts five times. The border stays.
void Planes::sharpen(float* values, float factor, float white) {
  std::copy_n(values, pixels_, spare_);
  for (int64_t y = 1; y + 1 < height_; ++y) {
    vectorized([=, width = width_, row = spare_ + y * width_, result = values + y * width_] {
      float* __restrict to = result;
      const auto column = [=](int64_t x) { return row[x - width] + row[x] + row[x + width]; };
      for (int64_t x = 1; x + 1 < width; ++x) {
        const float smooth = (column(x - 1) + column(x) + column(x + 1) + 4 * row[x]) / 13;
        to[x] = within(row[x] * factor + smooth * (1 - factor), white);
      }
    });
  }
}

void Planes::blur(float* values, float sigma, int64_t height, int64_t width) {
  if (height / 2 >= height_ || width / 2 >= width_ || !(sigma > 0)) {
    throw std::invalid_argument("the blur does not fit the image");
  }
  const std::vector<float> down = half_gaussian(sigma, height),
                           across = half_gaussian(sigma, width);
  const int64_t margin = across.size() - 1, reach = down.size() - 1;
  std::vector<const float*> rows;
  for (int64_t y = -reach; y < height_ + reach; ++y) {
    rows.push_back(values + reflected(y, height_) * width_);
  }
  std::vector<float> wide(width_ + 2 * margin);
  float* const middle = wide.data() + margin;
  for (int64_t y = 0; y < height_; ++y) {
    convolve([around = &rows[y + reach]](int64_t j) { return around[j]; }, down, width_, middle);
    for (int64_t j = 1; j <= margin; ++j) {
      middle[-j] = middle[j], middle[width_ - 1 + j] = middle[width_ - 1 - j];
    }
    convolve([=](int64_t j) { return middle + j; }, across, width_, spare_ + y * width_);
  }
  std::copy_n(spare_, pixels_, values);
}

}  // namespace tfbridge
