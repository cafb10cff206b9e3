// Counter-based randomness: any draw can be computed without the ones before it.
#pragma once

#include <array>
#include <vector>

#include "base.h"

namespace tfbridge {

// Block `n` of TensorFlow's Philox4x32-10 stream for the seed pair (a, b).
inline std::array<uint32_t, 4> philox(uint64_t a, uint64_t b, uint64_t n) {
  const auto low = [](uint64_t value) { return static_cast<uint32_t>(value); };
  const auto high = [](uint64_t value) { return static_cast<uint32_t>(value >> 32); };
  std::array<uint32_t, 4> c{low(n), high(n), low(b), high(b)};
  uint32_t k0 = low(a), k1 = high(a);
  for (int round = 0; round < 10; ++round, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
    const uint64_t p = uint64_t{0xD2511F53} * c[0], q = uint64_t{0xCD9E8D57} * c[2];
    c = {high(q) ^ c[1] ^ k0, low(q), high(p) ^ c[3] ^ k1, low(p)};
  }
  return c;
}

class WordStream {
 public:
  WordStream(uint64_t a, uint64_t b, uint64_t position = 0)
      : a_(a), b_(b), position_(position), block_(philox(a, b, position / 4)) {}

  uint32_t next() {
    const uint32_t word = block_[position_++ % 4];
    if (position_ % 4 == 0) block_ = philox(a_, b_, position_ / 4);
    return word;
  }

 private:
  uint64_t a_, b_, position_;
  std::array<uint32_t, 4> block_;
};

// A keyed bijection of [0, size): a Feistel network over the next power of two, applied until the
// result falls in range.
class Permutation {
 public:
  Permutation(uint64_t size, uint64_t a, uint64_t b);
  uint64_t operator()(uint64_t position) const;

 private:
  uint64_t size_;
  int low_bits_, high_bits_;
  std::vector<uint64_t> keys_;
};

// tf.data's shuffle buffer, over slot numbers; the caller keeps what the slots stand for. It is
// full when its items weigh `capacity`, so a weight of 1 bounds it in records.
class ShuffleBuffer {
 public:
  ShuffleBuffer(int64_t capacity, uint64_t a, uint64_t b) : capacity_(capacity), words_(a, b) {}

  // Queues one more input, and returns its slot.
  int64_t push(int64_t weight);
  // The next output's slot, now free; or -1 if more input is needed or, once `ended`, none is left.
  int64_t draw(bool ended);
  int64_t weight() const { return weight_; }
  int64_t slots() const { return slots_; }

 private:
  struct Item {
    int64_t slot, weight;
  };

  int64_t capacity_, weight_ = 0, slots_ = 0;
  WordStream words_;
  std::vector<Item> queue_;  // [head_, admitted_) is the buffer, and the rest waits to enter it
  size_t head_ = 0, admitted_ = 0;
  std::vector<int64_t> free_;
};

}  // namespace tfbridge
