#include "retouch.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <stdexcept>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace tfbridge {
namespace {

using Eight = float __attribute__((vector_size(32)));

// For floats, and for eight at once.
template <class T>
T least(T a, T b) {
  return a < b ? a : b;
}
template <class T>
T most(T a, T b) {
  return a > b ? a : b;
}
template <class T>
T within(T value, float top) {
  return least(most(value, T{}), T{} + top);
}
template <class T>
T grey(T r, T g, T b) {
  return 0.2989f * r + 0.587f * g + 0.114f * b;
}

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

#if defined(__x86_64__)
// These two do the pixels that fill whole vectors, and return how many.
TFBRIDGE_AVX2 int64_t split_rgb(const uint8_t* from, int64_t pixels, int64_t stride, float* to) {
  const __m256i reds = _mm256_setr_epi32(0, 3, 6, 1, 4, 7, 2, 5);
  const __m256i greens = _mm256_setr_epi32(1, 4, 7, 2, 5, 0, 3, 6);
  const __m256i blues = _mm256_setr_epi32(2, 5, 0, 3, 6, 1, 4, 7);
  int64_t i = 0;
  for (; i + 8 <= pixels; i += 8) {
    const auto* values = reinterpret_cast<const float*>(from) + 3 * i;
    const __m256 a = _mm256_loadu_ps(values), b = _mm256_loadu_ps(values + 8),
                 c = _mm256_loadu_ps(values + 16);
    const __m256 red = _mm256_blend_ps(_mm256_blend_ps(a, b, 0x92), c, 0x24);
    const __m256 green = _mm256_blend_ps(_mm256_blend_ps(a, b, 0x24), c, 0x49);
    const __m256 blue = _mm256_blend_ps(_mm256_blend_ps(a, b, 0x49), c, 0x92);
    _mm256_storeu_ps(to + i, _mm256_permutevar8x32_ps(red, reds));
    _mm256_storeu_ps(to + stride + i, _mm256_permutevar8x32_ps(green, greens));
    _mm256_storeu_ps(to + 2 * stride + i, _mm256_permutevar8x32_ps(blue, blues));
  }
  return i;
}

TFBRIDGE_AVX2 int64_t join_rgb(const float* from, int64_t pixels, int64_t stride, uint8_t* to) {
  const __m256i order =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11, 0, 0, 0, 0));
  int64_t i = 0;
  for (; i + 10 <= pixels; i += 8) {  // the last store reaches four bytes further
    const __m256i r = _mm256_cvtps_epi32(_mm256_loadu_ps(from + i));
    const __m256i g = _mm256_cvtps_epi32(_mm256_loadu_ps(from + stride + i));
    const __m256i b = _mm256_cvtps_epi32(_mm256_loadu_ps(from + 2 * stride + i));
    const __m256i bytes = _mm256_shuffle_epi8(
        _mm256_packus_epi16(_mm256_packs_epi32(r, g), _mm256_packs_epi32(b, b)), order);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + 3 * i), _mm256_castsi256_si128(bytes));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + 3 * i + 12),
                     _mm256_extracti128_si256(bytes, 1));
  }
  return i;
}
#else
int64_t split_rgb(const uint8_t*, int64_t, int64_t, float*) { return 0; }
int64_t join_rgb(const float*, int64_t, int64_t, uint8_t*) { return 0; }
#endif

}  // namespace

Planes::Planes(const Image& image, std::vector<float>& memory)
    : height_(image.height), width_(image.width), channels_(image.channels) {
  pixels_ = height_ * width_;
  // Whole vectors, and apart in the cache's sets.
  stride_ = (pixels_ + 1023) / 1024 * 1024 + 272;
  memory.resize(std::max<size_t>(memory.size(), stride_ * (channels_ + 1)));
  values_ = memory.data(), spare_ = plane(channels_);
  Image rest = image;
  int64_t done = 0;
  const bool is_dense = image.pixel_stride == 3 && image.row_stride == 3 * width_;
  if (image.is_float && channels_ == 3 && is_dense && has_avx2()) {
    done = split_rgb(image.data, pixels_, stride_, values_);
    rest = Image::dense(image.data + 12 * done, true, 1, pixels_ - done, 3);
  }
  auto* const to = reinterpret_cast<uint8_t*>(values_ + done);
  tfbridge::store(rest, {to, true, rest.height, rest.width, channels_, stride_});
}

void Planes::store(const Output& out) const {
  if (out.plane_stride || channels_ == 1) {
    Image rows = Image::dense(values_, true, channels_, pixels_, 1);
    rows.row_stride = stride_;
    return tfbridge::store(rows, {out.data, out.is_float, channels_, pixels_, 1, 0});
  }
  const auto write = [&](auto* to, int64_t first) {
    for (int64_t c = 0; c < channels_; ++c) {
      const float* from = plane(c);
      for (int64_t i = first, stop = pixels_, step = channels_; i < stop; ++i) {
        to[i * step + c] = convert<std::remove_pointer_t<decltype(to)>>(from[i]);
      }
    }
  };
  if (out.is_float) return write(reinterpret_cast<float*>(out.data), 0);
  write(out.data, channels_ == 3 && has_avx2() ? join_rgb(values_, pixels_, stride_, out.data) : 0);
}

template <class Change>
void Planes::each_value(Change change) {
  for (int64_t c = 0; c < channels_; ++c) {
    vectorized([change, values = plane(c), count = pixels_] {
      for (int64_t i = 0; i < count; ++i) values[i] = change(values[i]);
    });
  }
}

template <class Change>
void Planes::each_colour(Change change) {
  if (channels_ != 3) return;
  vectorized([change, values = values_, pixels = pixels_, stride = stride_] {
    for (int64_t i = 0; i < pixels; i += 8) {
      Eight colours[3];
      for (int c = 0; c < 3; ++c) colours[c] = eight_at(values + c * stride + i);
      change(colours[0], colours[1], colours[2]);
      for (int c = 0; c < 3; ++c) std::memcpy(values + c * stride + i, &colours[c], sizeof(Eight));
    }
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
      return each_colour([=](Eight& r, Eight& g, Eight& b) {
        const Eight base = rest * grey(r, g, b);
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
    vectorized([&, values = plane(row / height_) + row % height_ * width_] {
      Eight sums = {};
      int64_t i = 0;
      for (; i + 8 <= width_; i += 8) sums += eight_at(values + i);
      float sum = 0;
      for (; i < width_; ++i) sum += values[i];
      for (int lane = 0; lane < 8; ++lane) sum += sums[lane];
      means[row / height_] += static_cast<double>(sum) / pixels_;
    });
  }
  return channels_ == 3 ? grey<float>(means[0], means[1], means[2]) : means[0];
}

// The greatest and least channel values stay, so only the hue, in sixths of a turn, is needed.
void Planes::turn_hue(float turns) {
  each_colour([shift = 6 * turns](Eight& r, Eight& g, Eight& b) {
    const Eight top = most(r, most(g, b)), range = top - least(r, least(g, b)), zero = {};
    const Eight lead = top == r ? g - b : top == g ? b - r : r - g;
    const Eight sector = top == r ? zero : top == g ? zero + 2 : zero + 4;
    const Eight hue = lead / most(range, zero + 1e-20f) + sector + shift;
    const auto channel = [=](float centre) {
      const Eight away = most(hue - centre, centre - hue);
      return top - range * within(least(away, most(away - 6, 6 - away)) - 1, 1);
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
