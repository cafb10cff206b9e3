// JPEG decoding with TensorFlow's settings, through a libjpeg-turbo that is found at run time.
#pragma once

#include <functional>

#include "base.h"
#include "libjpeg.h"

namespace tfbridge {

struct JpegHeader {
  uint32_t height, width;
  int components, precision;
  bool adobe;
  size_t size;  // the bytes before the first scan's data
};

// A part of the image as it is once its sides are divided by `reduction` and rounded up.
struct JpegRegion {
  uint32_t top, left, height, width;
  uint32_t reduction;  // 1, 2, 4 or 8
};

// Data that cannot be decoded throws std::invalid_argument, with libjpeg's message.
class JpegDecoder {
 public:
  // `find` gives a function's address, or null. A library that will not do throws runtime_error.
  explicit JpegDecoder(const std::function<void*(const char*)>& find);

  JpegHeader header(Span data) const;

  // Gives the pixels that decoding everything would, and stops at the region's last row.
  // `channels` is 1, 3 or 4. An image of four components needs 4, and gives CMYK.
  void decode(Span data, JpegRegion region, int channels, bool accurate, uint8_t* out) const;

 private:
  void decode_once(Span data, JpegRegion region, int channels, bool accurate, uint8_t* out,
                   bool doubts_padding) const;

  libjpeg::Functions functions_;
  libjpeg::Interface interface_;
};

}  // namespace tfbridge
