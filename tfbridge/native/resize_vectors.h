// Bilinear resizing of uint8 pixels in one pass, with a processor's widest vectors.
#pragma once

#include "taps.h"

namespace tfbridge {

// As `resize`. They are false, having done nothing, if this processor or these sizes do not suit.
bool bilinear_avx512(const Image& image, Method method, bool mirrored, Scaling scaling,
                     const Output& out);
bool bilinear_avx2(const Image& image, Method method, bool mirrored, Scaling scaling,
                   const Output& out);

// What both work out beforehand. A `Group` is the values of an output row that fill one vector.
template <class Group>
struct VectorPlan {
  std::vector<Tap> rows;
  std::vector<Group> groups;  // none if these sizes do not suit
  bool blends = false;        // shrinking by a whole factor may hit every column exactly

  // Makes all but the groups, and returns the columns' taps for those.
  std::vector<Tap> begin(const Image& image, Method method, bool mirrored, const Output& out) {
    rows = axis_taps(image.height, out.height, method, false);
    std::vector<Tap> columns = axis_taps(image.width, out.width, method, mirrored);
    blends = std::any_of(columns.begin(), columns.end(), [](Tap t) { return t.lower != t.upper; });
    groups.clear();
    return columns;
  }
};

}  // namespace tfbridge
