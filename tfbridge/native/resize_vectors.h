// Bilinear resizing of uint8 pixels in one pass, with a processor's widest vectors.
#pragma once

#include "image.h"

namespace tfbridge {

// As `resize`. They are false, having done nothing, if this processor or these sizes do not suit.
bool bilinear_avx512(const Image& image, Method method, bool mirrored, Scaling scaling,
                     const Output& out);
bool bilinear_avx2(const Image& image, Method method, bool mirrored, Scaling scaling,
                   const Output& out);

}  // namespace tfbridge
