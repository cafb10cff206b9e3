// Ops that make a new image from chosen pixels of another, and a colour where there are none.
#pragma once

#include "image.h"

namespace tfbridge {

enum class Border { kConstant, kEdge, kReflect, kSymmetric };  // as vision/geometry.py lists them

// `fill` has a value for each channel. Results are dense float32.
void pad(const Image& image, int64_t top, int64_t left, Border border, const float* fill,
         const Output& out);

// `inverse` is the two rows of a matrix that takes a point of the output to one of the input.
// Pixel i reaches from i to i + 1.
void warp(const Image& image, const double* inverse, bool bilinear, const float* fill,
          const Output& out);

// Sets a box of dense values to `fill`, or without one to normal noise.
void erase(float* values, const Image& image, const Window& box, const float* fill, uint64_t seed);

}  // namespace tfbridge
