// Pillow's resampling. Bytes are weighted in fixed point and rounded after each of two passes, so
// the weights, their precision and the order of the passes all decide the result.
#include <algorithm>
#include <cmath>

#include "image.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace tfbridge {
namespace {

constexpr int kFractionBits = 22;
constexpr int32_t kHalf = 1 << (kFractionBits - 1);
constexpr size_t kSpare = 16;  // bytes after a row, which vector loads and stores may reach

double weight_at(double distance, bool cubic) {
  const double x = std::abs(distance);
  if (!cubic) return x < 1 ? 1 - x : 0;
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

// For `count` outputs from `start` on, of an axis that goes from one length to another.
struct Weights {
  int64_t room;  // for each output's weights; it is even
  std::vector<int64_t> firsts, counts;
  std::vector<double> exact;
  std::vector<int32_t> fixed;

  Weights(int64_t from, int64_t to, int64_t start, int64_t count, bool cubic) {
    const double ratio = static_cast<double>(static_cast<float>(from)) / to;
    const double stretch = std::max(ratio, 1.), reach = stretch * (cubic ? 2 : 1);
    room = 2 * static_cast<int64_t>(std::ceil(reach)) + 2;
    exact.resize(count * room), fixed.resize(count * room);
    for (int64_t i = 0; i < count; ++i) {
      const double centre = (start + i + 0.5) * ratio;
      const auto first = std::clamp<int64_t>(centre - reach + 0.5, 0, from - 1);
      const auto stop = std::clamp<int64_t>(centre + reach + 0.5, first + 1, from);
      firsts.push_back(first), counts.push_back(stop - first);
      double *own = &exact[i * room], total = 0;
      for (int64_t j = first; j < stop; ++j) {
        total += own[j - first] = weight_at((j - centre + 0.5) * (1 / stretch), cubic);
      }
      for (int64_t j = 0; j < stop - first && total != 0; ++j) {
        own[j] /= total;
        fixed[i * room + j] = own[j] * (1 << kFractionBits) + (own[j] < 0 ? -0.5 : 0.5);
      }
    }
  }

  // Makes positions count from the first input that is used, and returns it and how many are.
  std::pair<int64_t, int64_t> trim() {
    const int64_t first = firsts.front();
    for (int64_t& one : firsts) one -= first;
    return {first, firsts.back() + counts.back()};
  }
};

template <class T>
struct Sums;

template <>
struct Sums<uint8_t> {
  using Sum = int32_t;
  static constexpr Sum kStart = kHalf;
  static const Sum* of(const Weights& weights, int64_t i) {
    return &weights.fixed[i * weights.room];
  }
  static uint8_t value(Sum sum) { return std::clamp(sum >> kFractionBits, 0, 255); }
};

template <>
struct Sums<float> {
  using Sum = double;
  static constexpr Sum kStart = 0;
  static const Sum* of(const Weights& weights, int64_t i) {
    return &weights.exact[i * weights.room];
  }
  static float value(Sum sum) { return static_cast<float>(sum); }
};

template <class T>
void down(const T* from, int64_t length, const Weights& weights, T* to) {
  std::vector<typename Sums<T>::Sum> row(length);
  for (size_t y = 0; y < weights.firsts.size(); ++y) {
    vectorized([length, own = Sums<T>::of(weights, y), count = weights.counts[y], data = row.data(),
                first = from + weights.firsts[y] * length, result = to + y * length] {
      auto* __restrict sums = data;
      std::fill_n(sums, length, Sums<T>::kStart);
      for (int64_t j = 0; j < count; ++j) {
        const T* __restrict line = first + j * length;
        const auto weight = own[j];
        for (int64_t i = 0; i < length; ++i) sums[i] += line[i] * weight;
      }
      T* __restrict made = result;
      for (int64_t i = 0; i < length; ++i) made[i] = Sums<T>::value(sums[i]);
    });
  }
}

#if defined(__x86_64__)
// Two RGB pixels at a time, in the first six lanes.
TFBRIDGE_AVX2 void across_rgb(const uint8_t* from, int64_t rows, int64_t length,
                              const Weights& weights, uint8_t* to) {
  const int64_t width = weights.firsts.size(), pairs = weights.room / 2;
  std::vector<int32_t> lanes(width * pairs * 8);
  for (int64_t i = 0; i < width * pairs; ++i) {
    for (int lane = 0; lane < 6; ++lane) lanes[8 * i + lane] = weights.fixed[2 * i + lane / 3];
  }
  const __m256i second = _mm256_setr_epi32(3, 4, 5, 6, 6, 6, 6, 6);
  const int64_t *firsts = weights.firsts.data(), *counts = weights.counts.data();
  for (int64_t y = 0; y < rows; ++y, from += length) {
    const auto* own = reinterpret_cast<const __m256i*>(lanes.data());
    for (int64_t x = 0; x < width; ++x, to += 3, own += pairs) {
      const uint8_t* pixels = from + 3 * firsts[x];
      __m256i sums = _mm256_setzero_si256();
      for (int64_t j = 0, count = (counts[x] + 1) / 2; j < count; ++j) {
        const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(pixels + 6 * j));
        sums = _mm256_add_epi32(
            sums, _mm256_mullo_epi32(_mm256_cvtepu8_epi32(bytes), _mm256_loadu_si256(own + j)));
      }
      sums = _mm256_add_epi32(sums, _mm256_permutevar8x32_epi32(sums, second));
      __m128i pixel = _mm_add_epi32(_mm256_castsi256_si128(sums), _mm_set1_epi32(kHalf));
      pixel = _mm_srai_epi32(pixel, kFractionBits);
      pixel = _mm_packs_epi32(pixel, pixel);
      const int32_t bytes = _mm_cvtsi128_si32(_mm_packus_epi16(pixel, pixel));
      std::memcpy(to, &bytes, sizeof bytes);
    }
  }
}
#endif

template <class T>
void across(const T* from, int64_t rows, int64_t length, int64_t channels, const Weights& weights,
            T* to) {
#if defined(__x86_64__)
  if constexpr (sizeof(T) == 1) {
    if (channels == 3 && has_avx2()) return across_rgb(from, rows, length, weights, to);
  }
#endif
  for (int64_t y = 0; y < rows; ++y, from += length) {
    for (size_t x = 0; x < weights.firsts.size(); ++x) {
      const auto* own = Sums<T>::of(weights, x);
      for (int64_t c = 0; c < channels; ++c) {
        const T* values = from + weights.firsts[x] * channels + c;
        auto sum = Sums<T>::kStart;
        for (int64_t j = 0; j < weights.counts[x]; ++j) sum += values[j * channels] * own[j];
        *to++ = Sums<T>::value(sum);
      }
    }
  }
}

template <class T>
void resample(Image image, bool cubic, const Window& window, const Output& out) {
  const int64_t fewer_rows = image.height - window.height, channels = image.channels;
  const bool down_first = fewer_rows > 0 && fewer_rows > 2 * (image.width - window.width);
  Weights rows(image.height, window.height, window.top, out.height, cubic);
  Weights columns(image.width, window.width, window.left, out.width, cubic);
  const auto [top, height] = rows.trim();
  const auto [left, width] = columns.trim();
  image.data = image.at(top, left), image.height = height, image.width = width;

  thread_local std::vector<T> buffers[2];
  const auto room = [&](int which, int64_t pixels) {
    buffers[which].resize(std::max(buffers[which].size(), pixels * channels + kSpare));
    return buffers[which].data();
  };
  const int64_t length = width * channels;
  T* const given = room(0, std::max(height * width, out.height * out.width));
  store(image, {reinterpret_cast<uint8_t*>(given), sizeof(T) == 4, height, width, channels, 0});
  T* const half = room(1, down_first ? out.height * width : height * out.width);
  if (down_first) {
    down(given, length, rows, half);
    across(half, out.height, length, channels, columns, given);
  } else {
    across(given, height, length, channels, columns, half);
    down(half, out.width * channels, rows, given);
  }
  store(Image::dense(given, sizeof(T) == 4, out.height, out.width, channels), out);
}

}  // namespace

void resize_as_pillow(const Image& image, bool cubic, bool in_bytes, const Window& window,
                      const Output& out) {
  in_bytes ? resample<uint8_t>(image, cubic, window, out)
           : resample<float>(image, cubic, window, out);
}

}  // namespace tfbridge
