#include "png.h"

#include <vector>

namespace tfbridge {
namespace {

enum Filter : uint8_t { kNone, kSub, kUp, kAverage, kPaeth };

// Whichever neighbour is nearest to left + above - corner.
inline int paeth(int left, int above, int corner) {
  const int to_left = std::abs(above - corner), to_above = std::abs(left - corner);
  const int to_corner = std::abs(left + above - 2 * corner);
  const int nearer = to_above < to_left ? above : left;
  const int distance = to_above < to_left ? to_above : to_left;
  return to_corner < distance ? corner : nearer;
}

// The pixel's size is a constant, so that its neighbours stay in registers.
template <size_t kPixel, class Predict>
void add_predictions(const uint8_t* from, const uint8_t* above, size_t size, uint8_t* to,
                     Predict predict) {
  int left[kPixel] = {}, corner[kPixel] = {};
  for (size_t at = 0; at < size; at += kPixel) {
    for (size_t lane = 0; lane < kPixel; ++lane) {
      const int up = above[at + lane];
      left[lane] = (from[at + lane] + predict(left[lane], up, corner[lane])) & 0xFF;
      corner[lane] = up;
      to[at + lane] = static_cast<uint8_t>(left[lane]);
    }
  }
}

template <size_t kPixel>
bool unfilter(const uint8_t* from, size_t height, size_t size, uint8_t* to) {
  const std::vector<uint8_t> zeros(size);
  const uint8_t* above = zeros.data();
  for (size_t row = 0; row < height; ++row, above = to, from += size, to += size) {
    const auto add = [&](auto predict) { add_predictions<kPixel>(from, above, size, to, predict); };
    switch (*from++) {
      case kNone:
        std::memcpy(to, from, size);
        break;
      case kSub:
        add([](int left, int, int) { return left; });
        break;
      case kUp:
        for (size_t at = 0; at < size; ++at) to[at] = static_cast<uint8_t>(from[at] + above[at]);
        break;
      case kAverage:
        add([](int left, int up, int) { return (left + up) >> 1; });
        break;
      case kPaeth:
        add([](int left, int up, int corner) { return paeth(left, up, corner); });
        break;
      default:
        return false;
    }
  }
  return true;
}

template <size_t... kPixel>
bool unfilter_any(const uint8_t* from, size_t height, size_t size, size_t pixel, uint8_t* to) {
  return ((pixel == kPixel && unfilter<kPixel>(from, height, size, to)) || ...);
}

}  // namespace

bool unfilter_png(const uint8_t* filtered, size_t height, size_t row_bytes, size_t pixel_bytes,
                  uint8_t* out) {
  return unfilter_any<1, 2, 3, 4, 6, 8>(filtered, height, row_bytes, pixel_bytes, out);
}

}  // namespace tfbridge
