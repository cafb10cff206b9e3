// Random lists of ops must stay inside their buffers. Python's tests check their values.
#include "check.h"
#include "guarded.h"
#include "image.h"

namespace tfbridge {
namespace {

Step drawn_step(Draws& draws, double& height, double& width) {
  const auto below = [&](double limit) { return static_cast<double>(draws.below(limit)); };
  const auto op = static_cast<Op>(draws.below(static_cast<int>(Op::kBlur) + 1));
  Step step{static_cast<double>(op), below(200) / 100 + 0.01, 255, 0, 0, {}};
  const auto reshape = [&] { step.a = height = 1 + below(12), step.b = width = 1 + below(70); };
  if (op == Op::kCrop || op == Op::kErase) {
    step.a = below(height), step.b = below(width);
    step.c = 1 + below(height - step.a), step.d = 1 + below(width - step.b);
    step.more[0] = -below(2);
    if (op == Op::kCrop) height = step.c, width = step.d;
  } else if (op == Op::kResize) {
    reshape();
    step.c = below(8), step.d = below(2);
  } else if (op == Op::kPad || op == Op::kWarp) {
    reshape();
    step.d = below(4);
    for (double& number : step.more) number = below(60) / 10 - 3;
  } else if (op == Op::kFlip) {
    step.a = below(2), step.b = below(2);
  } else if (op == Op::kRot90) {
    step.a = 1, std::swap(height, width);
  } else if (op == Op::kNormalize) {
    step.a = 0, step.b = 1;
  } else if (op == Op::kBlur) {
    step.c = 2 * below(height) + 1, step.d = 2 * below(width) + 1;
  } else if (op == Op::kGrayscale) {
    step.op = static_cast<double>(Op::kNothing);
  }
  return step;
}

void check_one_list(Draws& draws, Side side) {
  const int64_t rows = 1 + draws.below(12), columns = 1 + draws.below(70);
  const int64_t channels = draws.one_in(3) ? 1 + draws.below(4) : 3;
  const Guarded input(draws.bytes(rows * columns * channels), side);
  const Image image = Image::dense(input.data(), false, rows, columns, channels);
  double height = rows, width = columns;
  std::vector<Step> steps;
  for (size_t n = draws.below(5); n; --n) steps.push_back(drawn_step(draws, height, width));

  // Whatever the type and layout, the values are the same.
  const int64_t pixels = height * width;
  const Guarded floats(4 * pixels * channels, side), bytes(pixels * channels, side);
  const bool in_planes = draws.one_in(2);
  Output out{floats.data(), true, int64_t(height), int64_t(width), channels, 0};
  Canvases canvases;
  transform_image(image, steps.data(), steps.size(), {1, 2, 3, 4}, out, canvases);
  out.data = bytes.data(), out.is_float = false, out.plane_stride = in_planes * pixels;
  transform_image(image, steps.data(), steps.size(), {1, 2, 3, 4}, out, canvases);
  for (int64_t i = 0; i < pixels * channels; ++i) {
    const int64_t at = in_planes ? i % channels * pixels + i / channels : i;
    CHECK(bytes.data()[at] == to_byte(value_at<float>(floats.data(), i)));
  }
}

}  // namespace

void check_transforming() {
  Draws draws;
  for (int round = 0; round < 1500; ++round)
    check_one_list(draws, round % 2 ? Side::kEnd : Side::kStart);
}

}  // namespace tfbridge
