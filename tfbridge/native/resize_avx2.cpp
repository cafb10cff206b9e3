#include "resize_vectors.h"

#if defined(__x86_64__)
#include <immintrin.h>

namespace tfbridge {
namespace {

// Eight values of an output row. Each four find their inputs in one window of 16 bytes.
struct alignas(32) Group {
  uint32_t lower[8], upper[8];  // as shuffles of the windows
  float weights[8];
  int64_t windows[2];
  int64_t first;  // a row's last group overlaps the one before, so as not to pass its end
};

struct Plan : VectorPlan<Group> {
  void make(const Image& image, Method method, bool mirrored, const Output& out) {
    const std::vector<Tap> columns = begin(image, method, mirrored, out);
    const int64_t length = out.width * out.channels;
    const int64_t last_pixel = (image.width - 1) * image.pixel_stride;
    const int64_t last_window = std::max<int64_t>(last_pixel, 0) + image.channels - 16;
    if (length < 8 || last_window < std::min<int64_t>(last_pixel, 0)) return;
    for (int64_t next = 0; next < length; next += 8) {
      Group& group = groups.emplace_back();
      group.first = std::min(next, length - 8);
      const Tap* tap = &columns[group.first / image.channels];
      for (int64_t half = 0, channel = group.first % image.channels; half < 8; half += 4) {
        int64_t lower[4], upper[4], window = last_window;
        for (int i = 0; i < 4; ++i) {
          lower[i] = tap->lower * image.pixel_stride + channel;
          upper[i] = tap->upper * image.pixel_stride + channel;
          group.weights[half + i] = tap->weight;
          window = std::min({window, lower[i], upper[i]});
          if (++channel == image.channels) channel = 0, ++tap;
        }
        for (int i = 0; i < 4; ++i) {
          if (std::max(lower[i], upper[i]) - window > 15) return groups.clear();
          group.lower[half + i] = 0x80808000u | static_cast<uint32_t>(lower[i] - window);
          group.upper[half + i] = 0x80808000u | static_cast<uint32_t>(upper[i] - window);
        }
        group.windows[half / 4] = window;
      }
    }
  }
};

TFBRIDGE_AVX2 inline __m256 pick(__m256i bytes, const uint32_t* places) {
  const __m256i shuffle = _mm256_load_si256(reinterpret_cast<const __m256i*>(places));
  return _mm256_cvtepi32_ps(_mm256_shuffle_epi8(bytes, shuffle));
}

template <bool kBlends>
TFBRIDGE_AVX2 inline __m256 across(const uint8_t* row, const Group& group) {
  const __m256i bytes =
      _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(row + group.windows[1]),
                          reinterpret_cast<const __m128i*>(row + group.windows[0]));
  const __m256 lower = pick(bytes, group.lower);
  if (!kBlends) return lower;
  return lower + (pick(bytes, group.upper) - lower) * _mm256_load_ps(group.weights);
}

// It stores nothing but its results, as any other store would wait behind the streaming ones.
template <bool kBlends>
TFBRIDGE_AVX2 void run(const Plan& plan, const Image image, Scaling scaling, const Output out) {
  const int64_t length = out.width * out.channels;
  const bool streamed = out.streamed && (reinterpret_cast<size_t>(out.data) | 4 * length) % 32 == 0;
  const Group *const first = plan.groups.data(), *const last = first + plan.groups.size();
  for (int64_t y = 0; y < out.height; ++y) {
    const Tap tap = plan.rows[y];
    const uint8_t *top = image.at(tap.lower, 0), *bottom = image.at(tap.upper, 0);
    const uint8_t* soon = image.at(plan.rows[std::min(y + 6, out.height - 1)].lower, 0);
    for (const Group* group = first; group != last; ++group) {
      __builtin_prefetch(soon + group->windows[0]);
      __m256 values = across<kBlends>(top, *group);
      if (top != bottom) values += (across<kBlends>(bottom, *group) - values) * tap.weight;
      if (scaling.scales) {
        values = values * _mm256_loadu_ps(scaling.scales + group->first) -
                 _mm256_loadu_ps(scaling.shifts + group->first);
      }
      const int64_t place = y * length + group->first;
      if (!out.is_float) {
        // Packing clamps from below, and a NaN, which this order of operands keeps, to 0.
        const __m256i whole = _mm256_cvtps_epi32(_mm256_min_ps(_mm256_set1_ps(255.f), values));
        const __m128i words =
            _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
        _mm_storeu_si64(out.data + place, _mm_packus_epi16(words, words));
      } else if (streamed) {
        _mm256_stream_ps(reinterpret_cast<float*>(out.data) + place, values);
      } else {
        _mm256_storeu_ps(reinterpret_cast<float*>(out.data) + place, values);
      }
    }
  }
  if (streamed) _mm_sfence();
}

}  // namespace

bool bilinear_avx2(const Image& image, Method method, bool mirrored, Scaling scaling,
                   const Output& out) {
  if (image.is_float || !has_avx2()) return false;
  const Plan& plan = plan_for<Plan>(image, method, mirrored, out);
  if (plan.groups.empty()) return false;
  (plan.blends ? run<true> : run<false>)(plan, image, scaling, out);
  return true;
}

}  // namespace tfbridge
#else
bool tfbridge::bilinear_avx2(const Image&, Method, bool, Scaling, const Output&) { return false; }
#endif
