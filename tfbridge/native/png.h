// The one step of PNG decoding in which each byte depends on the last.
#pragma once

#include "base.h"

namespace tfbridge {

// `filtered` has `height` rows, each a filter's number and then `row_bytes` bytes, which is a
// multiple of `pixel_bytes`. False if a filter, or the size of a pixel, is not one of PNG's.
bool unfilter_png(const uint8_t* filtered, size_t height, size_t row_bytes, size_t pixel_bytes,
                  uint8_t* out);

}  // namespace tfbridge
