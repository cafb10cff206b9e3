#include "image.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "retouch.h"
#include "warp.h"

namespace tfbridge {
namespace {

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

template <class From, class To>
void store_as(const Image image, const Output out) {
  const int64_t width = image.width, channels = image.channels, stride = image.pixel_stride;
  To* const first = reinterpret_cast<To*>(out.data);
  for (int64_t y = 0; y < image.height; ++y) {
    const uint8_t* __restrict row = image.at(y, 0);
    if (!out.plane_stride && stride == channels) {
      To* __restrict to = first + y * width * channels;
      for (int64_t i = 0; i < width * channels; ++i) to[i] = convert<To>(value_at<From>(row, i));
      continue;
    }
    if (out.plane_stride && channels == 3 && stride == 3) {  // constant steps allow vectors
      To* __restrict r = first + y * width, * __restrict g = r + out.plane_stride;
      To* __restrict b = g + out.plane_stride;
      for (int64_t x = 0; x < width; ++x) {
        r[x] = convert<To>(value_at<From>(row, 3 * x));
        g[x] = convert<To>(value_at<From>(row, 3 * x + 1));
        b[x] = convert<To>(value_at<From>(row, 3 * x + 2));
      }
      continue;
    }
    for (int64_t c = 0; c < channels; ++c) {
      To* __restrict to = out.plane_stride ? first + c * out.plane_stride + y * width
                                           : first + y * width * channels + c;
      const int64_t step = out.plane_stride ? 1 : channels;
      for (int64_t x = 0; x < width; ++x) {
        to[x * step] = convert<To>(value_at<From>(row, x * stride + c));
      }
    }
  }
}

// Replaces each value with change(value, scale, shift).
template <class Change>
void per_channel(float* values, const Image& image, Scaling scaling, Change change) {
  vectorized([=, length = image.width * image.channels, height = image.height] {
    for (int64_t y = 0; y < height; ++y) {
      float* __restrict row = values + y * length;
      for (int64_t i = 0; i < length; ++i) {
        row[i] = change(row[i], scaling.scales[i], scaling.shifts[i]);
      }
    }
  });
}

// TensorFlow sums by folding the second half of the pixels onto the first.
std::vector<float> channel_means(const float* values, const Image& image) {
  const int64_t pixels = image.height * image.width, channels = image.channels;
  std::vector<float> sums(values, values + (pixels + 1) / 2 * channels);
  const float* from = values;
  for (int64_t left = pixels; left > 1; left = (left + 1) / 2, from = sums.data()) {
    const float* upper = from + (left + 1) / 2 * channels;
    for (int64_t i = 0; i < left / 2 * channels; ++i) sums[i] += upper[i];
  }
  sums.resize(channels);
  for (float& sum : sums) sum *= 1.f / static_cast<float>(pixels);
  return sums;
}

void standardize(float* values, int64_t count) {
  double sum = 0, squares = 0;
  for (int64_t i = 0; i < count; ++i) sum += values[i];
  const float mean = static_cast<float>(sum / count);
  for (int64_t i = 0; i < count; ++i) {
    const double difference = values[i] - mean;
    squares += difference * difference;
  }
  const float deviation = std::max(std::sqrt(static_cast<float>(squares / count)),
                                   1.f / std::sqrt(static_cast<float>(count)));
  for (int64_t i = 0; i < count; ++i) values[i] = (values[i] - mean) / deviation;
}

class Run {
 public:
  Run(Image image, const std::vector<float>& constants, const Output& out, Canvases& canvases)
      : image_(image), constants_(constants), out_(out), canvases_(canvases) {}

  void apply(const Step* step, const Step* end) {
    for (; step != end; ++step) {
      const auto a = static_cast<int64_t>(step->a), b = static_cast<int64_t>(step->b);
      switch (step->code()) {
        case Op::kCrop:
          crop(window_of(*step, image_.height, image_.width));
          break;
        case Op::kResize:
          step = resize_to(a, b, step, end);
          break;
        case Op::kFlip:
          flip(a, b);
          break;
        case Op::kRot90:
          for (int64_t turn = 0; turn < (a & 3); ++turn) quarter_turn();
          break;
        case Op::kGrayscale:
          to_grey(step, end);
          break;
        case Op::kPad:
        case Op::kWarp:
          redraw(a, b, step, end);
          break;
        case Op::kNothing:
          break;
        default:
          if (step->code() < Op::kScale) {
            adjust(*step, editable(step, end));
          } else {
            step = retouch(step, end);
          }
      }
    }
    require(fits(image_.height, image_.width, image_.channels), "the output has another shape");
    if (image_.data != out_.data) store(image_, out_);
  }

 private:
  bool fits(int64_t height, int64_t width, int64_t channels) const {
    return height == out_.height && width == out_.width && channels == out_.channels;
  }

  // Where the next dense image goes: the output itself, if the steps left all work in place.
  Output target(int64_t height, int64_t width, const Step* step, const Step* end) {
    const bool in_place = std::all_of(step, end, [](const Step& later) {
      return later.code() >= Op::kNothing && later.code() < Op::kScale;
    });
    if (in_place && (out_.is_float || is_done(step, end)) && !out_.plane_stride &&
        fits(height, width, image_.channels)) {
      Output direct = out_;
      direct.streamed &= step == end;
      return direct;
    }
    return canvas(height, width);
  }

  static bool is_done(const Step* step, const Step* end) {
    return std::all_of(step, end, [](const Step& later) { return later.code() == Op::kNothing; });
  }

  Output canvas(int64_t height, int64_t width) {
    std::vector<float>& buffer = canvases_.buffers[turn_ ^= 1];
    buffer.resize(std::max<size_t>(buffer.size(), height * width * image_.channels));
    return {reinterpret_cast<uint8_t*>(buffer.data()), true, height, width, image_.channels, 0};
  }

  void adopt(const Output& made) {
    image_ = Image::dense(made.data, made.is_float, made.height, made.width, made.channels);
    own_ = made.data;
  }

  float* editable(const Step* step, const Step* end) {
    if (!own_) {
      const Output made = target(image_.height, image_.width, step, end);
      store(image_, made);
      adopt(made);
    }
    return reinterpret_cast<float*>(own_);
  }

  // A left-right flip and a Normalize that come next cost nothing when the resize does them too.
  // Returns the last step that it did.
  const Step* resize_to(int64_t height, int64_t width, const Step* step, const Step* end) {
    require(height > 0 && width > 0, "a size must be positive");
    const auto method = static_cast<Method>(static_cast<int>(step->c));
    const auto next_is = [&](Op op) { return step + 1 != end && step[1].code() == op; };
    if (method >= Method::kPillowBilinear) {
      const bool in_bytes = step->d != 0;
      Window window{0, 0, height, width};
      if (next_is(Op::kCrop)) {  // only what is kept is computed
        const Window kept = window_of(*++step, height, width);
        window.top = kept.top, window.left = kept.left, height = kept.height, width = kept.width;
      }
      const Output made = target(height, width, step + 1, end);
      resize_as_pillow(image_, method == Method::kPillowBicubic, in_bytes, window, made);
      adopt(made);
      return step;
    }
    const bool mirrored = next_is(Op::kFlip) && step[1].b == 0 && (++step)->a != 0;
    Scaling scaling;
    if (next_is(Op::kNormalize) && (method == Method::kBilinear || method == Method::kTf1)) {
      scaling = scaling_of(*++step, width);
    }
    const Output made = target(height, width, step + 1, end);
    resize(image_, method, mirrored, scaling, made);
    adopt(made);
    return step;
  }

  // Constants hold (scale, shift) pairs: `b` of them from `a` on, one for all channels or one each.
  Scaling scaling_of(const Step& step, int64_t width) {
    const auto first = static_cast<size_t>(step.a), pairs = static_cast<size_t>(step.b);
    const size_t channels = image_.channels;
    require(first + 2 * pairs <= constants_.size() && (pairs == 1 || pairs == channels),
            "the constants do not match the channels");
    return tiled(width, [&](size_t c) {
      const float* pair = &constants_[first + (pairs == 1 ? 0 : 2 * c)];
      return std::pair(pair[0], pair[1]);
    });
  }

  // Repeats two numbers for each channel along a row, so that loops over values need no modulo.
  template <class Terms>
  Scaling tiled(int64_t width, Terms terms_of) {
    const int64_t channels = image_.channels, length = width * channels;
    canvases_.terms.resize(2 * length);
    float* terms = canvases_.terms.data();
    for (int64_t c = 0; c < channels; ++c) {
      const auto [scale, shift] = terms_of(c);
      for (int64_t i = c; i < length; i += channels) terms[i] = scale, terms[length + i] = shift;
    }
    return {terms, terms + length};
  }

  static Window window_of(const Step& step, int64_t height, int64_t width) {
    require(step.a >= 0 && step.b >= 0 && step.c >= 1 && step.d >= 1 && step.a + step.c <= height &&
                step.b + step.d <= width,
            "a crop leaves the image");
    const auto whole = [](double value) { return static_cast<int64_t>(value); };
    return {whole(step.a), whole(step.b), whole(step.c), whole(step.d)};
  }

  const float* fill_of(double first) const {
    require(first >= 0 && first + image_.channels <= constants_.size(), "a fill is too short");
    return &constants_[static_cast<size_t>(first)];
  }

  void redraw(int64_t height, int64_t width, const Step* step, const Step* end) {
    require(height > 0 && width > 0, "a size must be positive");
    const Output made =
        out_.is_float ? target(height, width, step + 1, end) : canvas(height, width);
    if (step->code() == Op::kPad) {
      const auto border = static_cast<Border>(static_cast<int>(step->d));
      pad(image_, step->more[0], step->more[1], border, fill_of(step->c), made);
    } else {
      warp(image_, step->more, step->d != 0, fill_of(step->c), made);
    }
    adopt(made);
  }

  // Does every such step that comes next, and returns the last.
  const Step* retouch(const Step* step, const Step* end) {
    Planes planes(image_, canvases_.planes);
    for (; step != end && (step->code() >= Op::kScale || step->code() == Op::kNothing); ++step) {
      if (step->code() != Op::kNothing) planes.retouch(*step);
    }
    const bool is_last = step == end && fits(image_.height, image_.width, image_.channels);
    const Output made = is_last ? out_ : target(image_.height, image_.width, step, end);
    planes.store(made);
    adopt(made);
    return step - 1;
  }

  void crop(const Window& kept) {
    image_.data = image_.at(kept.top, kept.left);
    image_.height = kept.height;
    image_.width = kept.width;
    own_ = nullptr;
  }

  void flip(bool left_right, bool up_down) {
    image_.data = image_.at(up_down ? image_.height - 1 : 0, left_right ? image_.width - 1 : 0);
    if (left_right) image_.pixel_stride *= -1;
    if (up_down) image_.row_stride *= -1;
    if (left_right || up_down) own_ = nullptr;
  }

  void quarter_turn() {
    flip(true, false);
    std::swap(image_.height, image_.width);
    std::swap(image_.row_stride, image_.pixel_stride);
  }

  void to_grey(const Step* step, const Step* end) {
    if (image_.channels == 1) return;
    require(image_.channels == 3, "greyscale needs three channels");
    float* values = editable(step, end);
    for (int64_t i = 0; i < image_.height * image_.width; ++i) {
      values[i] =
          (0.2989f * values[3 * i] + 0.587f * values[3 * i + 1]) + 0.114f * values[3 * i + 2];
    }
    image_ = Image::dense(values, true, image_.height, image_.width, 1);
  }

  void adjust(const Step& step, float* values) {
    const int64_t count = image_.values();
    const auto amount = static_cast<float>(step.a);
    if (step.code() == Op::kBrightness) {
      for (int64_t i = 0; i < count; ++i) values[i] += amount;
    } else if (step.code() == Op::kContrast) {
      const std::vector<float> means = channel_means(values, image_);
      const Scaling terms =
          tiled(image_.width, [&](size_t c) { return std::pair(amount, means[c]); });
      per_channel(values, image_, terms,
                  [](float value, float by, float mean) { return (value - mean) * by + mean; });
    } else if (step.code() == Op::kErase) {
      const float* fill = step.more[0] < 0 ? nullptr : fill_of(step.more[0]);
      erase(values, image_, window_of(step, image_.height, image_.width), fill, step.more[1]);
    } else if (step.code() == Op::kStandardize) {
      standardize(values, count);
    } else {
      require(step.code() == Op::kNormalize, "there is no such op");
      per_channel(values, image_, scaling_of(step, image_.width),
                  [](float value, float scale, float shift) { return value * scale - shift; });
    }
  }

  Image image_;
  uint8_t* own_ = nullptr;  // image_.data, while the image is dense and ours to change
  int turn_ = 0;
  const std::vector<float>& constants_;
  const Output& out_;
  Canvases& canvases_;
};

}  // namespace

void store(const Image& image, const Output& out) {
  with_types(image, out, [&](auto from, auto to) {
    vectorized([&] { store_as<decltype(from), decltype(to)>(image, out); });
  });
}

void transform_image(Image image, const Step* steps, size_t count,
                     const std::vector<float>& constants, const Output& out, Canvases& canvases) {
  require(image.values() > 0, "the image is empty");
  Run(image, constants, out, canvases).apply(steps, steps + count);
}

}  // namespace tfbridge
