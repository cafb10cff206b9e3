// Where each output position of a resize lies in the input.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "image.h"

namespace tfbridge {

// An output position's two neighbours in the input, and how far it lies towards the second.
struct Tap {
  int64_t lower, upper;
  float weight;
};

inline std::vector<Tap> axis_taps(int64_t from, int64_t to, Method method, bool mirrored) {
  const float ratio = static_cast<float>(from) / static_cast<float>(to);
  const bool centred = method == Method::kBilinear || method == Method::kNearest;
  const auto inside = [&](float at) { return std::clamp<int64_t>(at, 0, from - 1); };
  std::vector<Tap> taps(to);
  for (int64_t i = 0; i < to; ++i) {
    float at = (static_cast<float>(i) + (centred ? 0.5f : 0.f)) * ratio;
    if (method == Method::kBilinear) at -= 0.5f;
    const float below = std::floor(at);
    taps[mirrored ? to - 1 - i : i] = {inside(below), inside(std::ceil(at)), at - below};
  }
  return taps;
}

// What a resize works out beforehand. Each thread keeps its last, while the images stay alike.
template <class Plan>
Plan& plan_for(const Image& image, Method method, bool mirrored, const Output& out) {
  using Key = std::array<int64_t, 9>;
  thread_local Key last{};
  thread_local Plan plan;
  const Key key{image.height,   image.width, image.channels, image.pixel_stride,
                image.is_float, out.height,  out.width,      static_cast<int>(method),
                mirrored};
  if (key != last) {
    last = {};
    plan.make(image, method, mirrored, out);
    last = key;
  }
  return plan;
}

}  // namespace tfbridge
