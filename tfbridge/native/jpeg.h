// JPEG decoding with TensorFlow's settings, through a libjpeg-turbo that is found at run time.
#pragma once

#include "base.h"
#include "libjpeg.h"
#include "library.h"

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

struct JpegRows {
  uint8_t* first;
  size_t stride;
};

// Data that cannot be decoded throws std::invalid_argument, with libjpeg's message.
class JpegDecoder {
 public:
  // A library that will not do throws runtime_error.
  JpegDecoder(const Library& library, bool own_huffman);

  JpegHeader header(Span data) const;

  // Gives the pixels that decoding everything would, and stops at the region's last row.
  // `channels` is 1, 3 or 4. An image of four components needs 4, and gives CMYK. Returns whether
  // a `HuffmanScan` did the reading.
  bool decode(Span data, JpegRegion region, int channels, bool accurate, JpegRows out) const;

 private:
  enum class Route { kOwnHuffman, kDoubtingPadding, kPlain };

  bool decode_once(Span data, JpegRegion region, int channels, bool accurate, JpegRows out,
                   Route route) const;

  libjpeg::Functions functions_;
  libjpeg::Interface interface_;
  bool own_huffman_;
};

}  // namespace tfbridge
