#pragma once

#include "image.h"

namespace tfbridge {

// Bilinear resizing of uint8 pixels in one pass. Returns false, having written nothing, where the
// processor lacks the instructions or the image shrinks too much for them.
bool bilinear_avx512(const Image& image, Method method, bool mirrored, Scaling scaling,
                     const Output& out);

}  // namespace tfbridge
