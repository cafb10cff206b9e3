#include <algorithm>
#include <cmath>

#include "resize_vectors.h"
#include "taps.h"

namespace tfbridge {
namespace {

struct BilinearPlan {
  std::vector<Tap> rows, values;  // the latter for each value of an output row
  std::vector<float> cache;

  void make(const Image& image, Method method, bool mirrored, const Output& out) {
    rows = axis_taps(image.height, out.height, method, false);
    values.clear();
    for (const Tap& tap : axis_taps(image.width, out.width, method, mirrored)) {
      for (int64_t c = 0; c < image.channels; ++c) {
        values.push_back(
            {tap.lower * image.pixel_stride + c, tap.upper * image.pixel_stride + c, tap.weight});
      }
    }
    cache.resize(2 * values.size());
  }

  template <class From>
  void across(const uint8_t* row, float* out) const {
    for (const Tap& tap : values) {
      const float lower = value_at<From>(row, tap.lower), upper = value_at<From>(row, tap.upper);
      *out++ = lower + (upper - lower) * tap.weight;
    }
  }
};

template <class To>
void blend_rows(const float* top, const float* bottom, float weight, Scaling scaling,
                int64_t length, To* __restrict to) {
  const auto at = [=](int64_t i) { return top[i] + (bottom[i] - top[i]) * weight; };
  if (!scaling.scales) {
    for (int64_t i = 0; i < length; ++i) to[i] = convert<To>(at(i));
    return;
  }
  for (int64_t i = 0; i < length; ++i) {
    to[i] = convert<To>(at(i) * scaling.scales[i] - scaling.shifts[i]);
  }
}

template <class From, class To>
void bilinear(const Image& image, Method method, bool mirrored, Scaling scaling,
              const Output& out) {
  BilinearPlan& plan = plan_for<BilinearPlan>(image, method, mirrored, out);
  const int64_t length = out.width * out.channels;
  // Neighbouring input rows differ in parity, so two cached rows serve any scale.
  int64_t cached[2] = {-1, -1};
  const auto resized_row = [&](int64_t y) {
    float* row = &plan.cache[(y & 1) * length];
    if (cached[y & 1] != y) plan.across<From>(image.at(y, 0), row);
    cached[y & 1] = y;
    return row;
  };
  To* to = reinterpret_cast<To*>(out.data);
  for (size_t y = 0; y < plan.rows.size(); ++y, to += length) {
    // Shrinking skips rows, which the hardware prefetcher does not follow.
    if (y + 2 < plan.rows.size() && image.pixel_stride == image.channels) {
      const uint8_t* soon = image.at(plan.rows[y + 2].lower, 0);
      const int64_t bytes = image.width * image.channels * image.item_size();
      for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(soon + at);
    }
    const Tap& tap = plan.rows[y];
    const float *top = resized_row(tap.lower), *bottom = resized_row(tap.upper);
    vectorized([&] { blend_rows(top, bottom, tap.weight, scaling, length, to); });
  }
}

template <class From, class To>
void nearest(const Image& image, Method method, bool mirrored, const Output& out) {
  const std::vector<Tap> columns = axis_taps(image.width, out.width, method, mirrored);
  const int64_t channels = image.channels;
  To* to = reinterpret_cast<To*>(out.data);
  for (const Tap& row : axis_taps(image.height, out.height, method, false)) {
    for (const Tap& column : columns) {
      const uint8_t* pixel = image.at(row.lower, column.lower);
      for (int64_t c = 0; c < channels; ++c) *to++ = convert<To>(value_at<From>(pixel, c));
    }
  }
}

// For each output position, the weights of a run of inputs.
struct Runs {
  std::vector<int64_t> firsts, offsets{0};
  std::vector<float> weights;

  Runs(int64_t from, int64_t to, Method method) {
    for (int64_t i = 0; i < to; ++i) {
      method == Method::kBicubic ? add_cubic(from, to, i) : add_triangle(from, to, i);
      float total = 0;
      for (size_t j = offsets.back(); j < weights.size(); ++j) total += weights[j];
      for (size_t j = offsets.back(); j < weights.size(); ++j) weights[j] *= 1.f / total;
      offsets.push_back(static_cast<int64_t>(weights.size()));
    }
  }

  // It widens as the image shrinks.
  void add_triangle(int64_t from, int64_t to, int64_t i) {
    const float ratio = 1.f / (static_cast<float>(to) / static_cast<float>(from));
    const float radius = std::max(ratio, 1.f), per_radius = 1.f / radius;
    const auto inside = [&](float at) { return std::clamp<int64_t>(at, 0, from - 1); };
    const float centre = (static_cast<float>(i) + 0.5f) * ratio;
    const int64_t last = inside(std::floor(centre + radius - 0.5f));
    firsts.push_back(inside(std::ceil(centre - radius - 0.5f)));
    for (int64_t j = firsts.back(); j <= last; ++j) {
      const float distance = std::abs((static_cast<float>(j) + 0.5f - centre) * per_radius);
      weights.push_back(std::max(0.f, 1.f - distance));
    }
  }

  // Keys' kernel, which TensorFlow looks up at the nearest 1,024th of a pixel.
  void add_cubic(int64_t from, int64_t to, int64_t i) {
    const float ratio = static_cast<float>(from) / static_cast<float>(to);
    const float at = (static_cast<float>(i) + 0.5f) * ratio - 0.5f, below = std::floor(at);
    const int64_t pixel = std::min<int64_t>(below, from - 1);
    const double past = std::nearbyint((at - below) * 1024) / 1024;
    firsts.push_back(std::max<int64_t>(pixel - 1, 0));
    for (int64_t j = firsts.back(); j <= std::min(pixel + 2, from - 1); ++j) {
      const double x = std::abs(j - pixel - past);
      weights.push_back(x <= 1 ? (1.5 * x - 2.5) * x * x + 1 : ((2.5 - 0.5 * x) * x - 4) * x + 2);
    }
  }
};

template <class From, class To>
void weighted(Image image, Method method, bool mirrored, const Output& out) {
  const int64_t channels = image.channels, length = image.width * channels;
  std::vector<From> straightened;
  if (image.pixel_stride != channels) {
    straightened.resize(image.values());
    auto* data = reinterpret_cast<uint8_t*>(straightened.data());
    store(image, {data, image.is_float, image.height, image.width, channels, 0});
    image = Image::dense(data, image.is_float, image.height, image.width, channels);
  }
  const Runs rows(image.height, out.height, method), columns(image.width, out.width, method);
  // Channels are summed four at a time, so both rows have room for the last three to spill.
  using Four = float __attribute__((vector_size(16)));
  std::vector<float> tall(length + 3), narrow(out.width * channels + 3);
  for (int64_t y = 0; y < out.height; ++y) {
    std::fill(tall.begin(), tall.end(), 0.f);
    for (int64_t j = rows.offsets[y]; j < rows.offsets[y + 1]; ++j) {
      vectorized([row = image.at(rows.firsts[y] + j - rows.offsets[y], 0), weight = rows.weights[j],
                  length, sums = tall.data()] {
        float* __restrict to = sums;
        for (int64_t i = 0; i < length; ++i) to[i] += weight * value_at<From>(row, i);
      });
    }
    for (int64_t x = 0; x < out.width; ++x) {
      const int64_t column = mirrored ? out.width - 1 - x : x;
      for (int64_t c = 0; c < channels; c += 4) {
        const float* from = tall.data() + columns.firsts[column] * channels + c;
        Four sum = {};
        for (int64_t j = columns.offsets[column]; j < columns.offsets[column + 1]; ++j) {
          sum += columns.weights[j] * load<Four>(reinterpret_cast<const uint8_t*>(from));
          from += channels;
        }
        std::memcpy(&narrow[x * channels + c], &sum, sizeof sum);
      }
    }
    uint8_t* to = out.data + y * out.width * channels * sizeof(To);
    store(Image::dense(narrow.data(), true, 1, out.width, channels),
          {to, out.is_float, 1, out.width, channels, 0});
  }
}

}  // namespace

void resize(const Image& image, Method method, bool mirrored, Scaling scaling, const Output& out) {
  with_types(image, out, [&](auto from, auto to) {
    using From = decltype(from);
    using To = decltype(to);
    if (method == Method::kAntialias || method == Method::kBicubic) {
      return weighted<From, To>(image, method, mirrored, out);
    }
    if (method == Method::kNearest || method == Method::kTf1Nearest) {
      return nearest<From, To>(image, method, mirrored, out);
    }
    if (bilinear_avx512(image, method, mirrored, scaling, out)) return;
    if (bilinear_avx2(image, method, mirrored, scaling, out)) return;
    bilinear<From, To>(image, method, mirrored, scaling, out);
  });
}

}  // namespace tfbridge
