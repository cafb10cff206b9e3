// torchvision's changes of colour and sharpness. They work on a plane for each channel, where
// every loop is a plain run of vectors.
#pragma once

#include "image.h"

namespace tfbridge {

class Planes {
 public:
  Planes(const Image& image, std::vector<float>& memory);

  // A step from Op::kScale on. Its `a` is an amount, and `b` the value of white.
  void retouch(const Step& step);
  void store(const Output& out) const;

 private:
  float* plane(int64_t channel) const { return values_ + channel * stride_; }
  template <class Change>
  void each_value(Change change);
  template <class Change>
  void each_colour(Change change);
  float mean_grey() const;
  void turn_hue(float turns);
  void stretch(float* values, float white);
  void equalize(float* values, float white);
  void sharpen(float* values, float factor, float white);
  void blur(float* values, float sigma, int64_t height, int64_t width);

  int64_t height_, width_, channels_, pixels_, stride_;
  float *values_, *spare_;  // the second is one more plane
};

}  // namespace tfbridge
