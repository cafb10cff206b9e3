#include "boxes.h"

#include <algorithm>

namespace tfbridge {
namespace {

constexpr int64_t kBufferBytes = 1 << 18;

// The part of a box that lies in one chunk, as nested runs of bytes.
class Part {
 public:
  Part(const std::vector<File>& files, const Box& box, int64_t run)
      : files_(files), box_(box), run_(run) {}

  // From the innermost out.
  void add_axis(int64_t count, int64_t from_step, int64_t to_step) {
    if (count == 1) return;
    if (!rank_ && from_step == run_ && to_step == run_) {
      run_ *= count;
      return;
    }
    const int64_t inner = span(rank_);
    const bool close = (!rank_ || axes_[rank_ - 1].close) && from_step - inner <= kMaxGap;
    axes_[rank_++] = {count, from_step, to_step, inner + (count - 1) * from_step, close};
  }

  void read(int64_t from, uint8_t* to, std::vector<Range>& ranges) const {
    if (!rank_) return ranges.push_back({box_.file, from, run_, to, box_.row});
    const OpenFile file(files_[box_.file], box_.row);
    read(file, rank_, from, to);
    file.check_unchanged();
  }

 private:
  struct Axis {
    int64_t count, from_step, to_step;
    int64_t span;  // from its first byte to its last
    bool close;    // whether all gaps within it are short
  };

  int64_t span(size_t axes) const { return axes ? axes_[axes - 1].span : run_; }

  void read(const OpenFile& file, size_t axes, int64_t from, uint8_t* to) const {
    if (!axes) return file.read(from, run_, to);
    const Axis& axis = axes_[axes - 1];
    const int64_t inner = span(axes - 1);
    if (!axis.close || inner + axis.from_step > kBufferBytes) {
      for (int64_t i = 0; i < axis.count; ++i) {
        read(file, axes - 1, from + i * axis.from_step, to + i * axis.to_step);
      }
      return;
    }
    thread_local std::vector<uint8_t> buffer(kBufferBytes);
    const int64_t most = (kBufferBytes - inner) / axis.from_step + 1;
    for (int64_t first = 0; first < axis.count; first += most) {
      const int64_t count = std::min(most, axis.count - first);
      file.read(from + first * axis.from_step, (count - 1) * axis.from_step + inner, buffer.data());
      copy(axes, count, buffer.data(), to + first * axis.to_step);
    }
  }

  void copy(size_t axes, int64_t count, const uint8_t* from, uint8_t* to) const {
    const Axis axis = axes_[axes - 1];
    for (int64_t i = 0; i < count; ++i, from += axis.from_step, to += axis.to_step) {
      if (axes == 1) {
        std::memcpy(to, from, run_);
      } else {
        copy(axes - 1, axes_[axes - 2].count, from, to);
      }
    }
  }

  const std::vector<File>& files_;
  const Box& box_;
  int64_t run_;
  size_t rank_ = 0;
  Axis axes_[kMaxRank];
};

}  // namespace

void read_box(const std::vector<File>& files, const StoredArray& array, const Box& box,
              std::vector<Range>& ranges) {
  const size_t rank = array.rank;
  int64_t corner[kMaxRank];  // where the box enters the chunk at hand
  for (size_t axis = 0; axis < rank; ++axis) {
    if (!box.size[axis]) return;
    corner[axis] = box.start[axis];
  }
  const auto leaves_at = [&](size_t axis) {
    const int64_t side = array.chunk_shape[axis];
    return std::min(box.start[axis] + box.size[axis], (corner[axis] / side + 1) * side);
  };
  for (size_t moving = rank; moving;) {
    Part part(files, box, array.item_bytes);
    int64_t chunk = 0, chunks = 1, from = 0, to = 0;
    int64_t from_step = array.item_bytes, to_step = array.item_bytes;
    for (size_t axis = rank; axis--;) {
      const int64_t side = array.chunk_shape[axis];
      part.add_axis(leaves_at(axis) - corner[axis], from_step, to_step);
      chunk += corner[axis] / side * chunks;
      from += corner[axis] % side * from_step;
      to += (corner[axis] - box.start[axis]) * to_step;
      chunks *= (array.shape[axis] + side - 1) / side;
      from_step *= side, to_step *= box.size[axis];
    }
    part.read(array.chunks[2 * chunk] + from, box.out + to, ranges);
    for (moving = rank; moving; --moving) {
      const size_t axis = moving - 1;
      if ((corner[axis] = leaves_at(axis)) < box.start[axis] + box.size[axis]) break;
      corner[axis] = box.start[axis];
    }
  }
}

}  // namespace tfbridge
