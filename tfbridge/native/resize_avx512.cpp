#include "resize_vectors.h"

#if defined(__x86_64__)
#include <immintrin.h>

namespace tfbridge {
namespace {

// Up to sixteen values of an output row, whose inputs all lie in one window of 64 bytes.
struct alignas(64) Group {
  uint32_t lower[16], upper[16];  // within the window
  float weights[16];
  int64_t window;
  uint64_t readable;  // masks, so that nothing outside the image or the output is touched
  uint16_t written;
};

struct Plan : VectorPlan<Group> {
  void make(const Image& image, Method method, bool mirrored, const Output& out) {
    const std::vector<Tap> columns = begin(image, method, mirrored, out);
    const Tap* tap = columns.data();
    for (int64_t left = out.width * out.channels, channel = 0; left > 0; left -= 16) {
      const int count = static_cast<int>(std::min<int64_t>(left, 16));
      Group& group = groups.emplace_back();
      int64_t lower[16], upper[16], first = INT64_MAX, last = INT64_MIN;
      for (int i = 0; i < count; ++i) {
        lower[i] = tap->lower * image.pixel_stride + channel;
        upper[i] = tap->upper * image.pixel_stride + channel;
        group.weights[i] = tap->weight;
        first = std::min({first, lower[i], upper[i]});
        last = std::max({last, lower[i], upper[i]});
        if (++channel == image.channels) channel = 0, ++tap;
      }
      if (last - first > 63) return groups.clear();
      for (int i = 0; i < count; ++i) {
        group.lower[i] = static_cast<uint32_t>(lower[i] - first);
        group.upper[i] = static_cast<uint32_t>(upper[i] - first);
      }
      group.window = first;
      group.readable = ~uint64_t{0} >> (63 - (last - first));
      group.written = static_cast<uint16_t>(0xffff >> (16 - count));
    }
  }
};

TFBRIDGE_AVX512 inline __m512 pick(__m512i bytes, const uint32_t* places) {
  constexpr uint64_t kLowBytes = 0x1111111111111111;
  const __m512i picked = _mm512_maskz_permutexvar_epi8(kLowBytes, _mm512_load_si512(places), bytes);
  return _mm512_maskz_cvtepi32_ps(0xffff, picked);
}

template <bool kBlends>
TFBRIDGE_AVX512 inline __m512 across(const uint8_t* row, const Group& group) {
  const __m512i bytes = _mm512_maskz_loadu_epi8(group.readable, row + group.window);
  const __m512 lower = pick(bytes, group.lower);
  if (!kBlends) return lower;
  return lower + (pick(bytes, group.upper) - lower) * _mm512_load_ps(group.weights);
}

template <bool kBlends>
TFBRIDGE_AVX512 void run(const Plan& plan, const Image image, Scaling scaling, const Output out) {
  const int64_t length = out.width * out.channels;
  // Streaming stores write memory without reading it first, and leave the input in the cache.
  const bool streamed = out.streamed && (reinterpret_cast<size_t>(out.data) | 4 * length) % 64 == 0;
  const Group *const first = plan.groups.data(), *const last = first + plan.groups.size();
  for (int64_t y = 0; y < out.height; ++y) {
    const Tap tap = plan.rows[y];
    const uint8_t *top = image.at(tap.lower, 0), *bottom = image.at(tap.upper, 0);
    // Shrinking skips rows, which the hardware prefetcher does not follow.
    const uint8_t* soon = image.at(plan.rows[std::min(y + 6, out.height - 1)].lower, 0);
    int64_t x = 0;
    for (const Group* group = first; group != last; ++group, x += 16) {
      __builtin_prefetch(soon + group->window);
      __m512 values = across<kBlends>(top, *group);
      if (top != bottom)
        values += (across<kBlends>(bottom, *group) - values) * _mm512_set1_ps(tap.weight);
      const uint16_t written = group->written;
      if (scaling.scales) {
        values = values * _mm512_maskz_loadu_ps(written, scaling.scales + x) -
                 _mm512_maskz_loadu_ps(written, scaling.shifts + x);
      }
      const int64_t place = y * length + x;
      if (!out.is_float) {
        values = _mm512_maskz_max_ps(written, values, _mm512_setzero_ps());
        values = _mm512_maskz_min_ps(written, values, _mm512_set1_ps(255.f));
        _mm512_mask_cvtepi32_storeu_epi8(out.data + place, written,
                                         _mm512_maskz_cvtps_epi32(written, values));
      } else if (streamed) {
        _mm512_stream_ps(reinterpret_cast<float*>(out.data) + place, values);
      } else {
        _mm512_mask_storeu_ps(out.data + 4 * place, written, values);
      }
    }
  }
  if (streamed) _mm_sfence();
}

}  // namespace

bool bilinear_avx512(const Image& image, Method method, bool mirrored, Scaling scaling,
                     const Output& out) {
  if (image.is_float || !has_avx512()) return false;
  const Plan& plan = plan_for<Plan>(image, method, mirrored, out);
  if (plan.groups.empty()) return false;
  (plan.blends ? run<true> : run<false>)(plan, image, scaling, out);
  return true;
}

}  // namespace tfbridge
#else
bool tfbridge::bilinear_avx512(const Image&, Method, bool, Scaling, const Output&) { return false; }
#endif
