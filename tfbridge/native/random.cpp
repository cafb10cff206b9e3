#include "random.h"

#include <algorithm>
#include <utility>

namespace tfbridge {

Permutation::Permutation(uint64_t size, uint64_t a, uint64_t b) : size_(size) {
  // Narrow halves mix poorly, so small sets get a wider network and more rounds.
  int bits = 8;
  while (bits < 63 && uint64_t{1} << bits < size) ++bits;
  low_bits_ = bits / 2;
  high_bits_ = bits - low_bits_;
  keys_.resize(bits < 16 ? 16 : 6);
  WordStream words(a, b);
  for (uint64_t& key : keys_) {
    key = words.next();
    key = key << 32 | words.next();
  }
}

uint64_t Permutation::operator()(uint64_t position) const {
  const auto scramble = [](uint64_t value, int bits) {
    value *= 0x9E3779B97F4A7C15u;
    return (value ^ value >> 32) * 0xD6E8FEB86659FD93u >> (64 - bits);
  };
  uint64_t low = position & ((uint64_t{1} << low_bits_) - 1), high = position >> low_bits_;
  do {
    for (size_t round = 0; round < keys_.size(); round += 2) {
      high ^= scramble(low + keys_[round], high_bits_);
      low ^= scramble(high + keys_[round + 1], low_bits_);
    }
    position = high << low_bits_ | low;
  } while (position >= size_);
  return position;
}

int64_t ShuffleBuffer::push(int64_t weight) {
  if (head_ > queue_.size() / 2) {
    queue_.erase(queue_.begin(), queue_.begin() + head_);
    admitted_ -= std::exchange(head_, 0);
  }
  if (free_.empty()) free_.push_back(slots_++);
  queue_.push_back({free_.back(), weight});
  free_.pop_back();
  return queue_.back().slot;
}

int64_t ShuffleBuffer::draw(bool ended) {
  while (weight_ < capacity_ && admitted_ < queue_.size()) weight_ += queue_[admitted_++].weight;
  if ((weight_ < capacity_ && !ended) || head_ == admitted_) return -1;
  const auto size = static_cast<uint32_t>(std::min<size_t>(admitted_ - head_, UINT32_MAX));
  std::swap(queue_[head_], queue_[head_ + words_.next() % size]);
  const Item drawn = queue_[head_++];
  weight_ -= drawn.weight;
  free_.push_back(drawn.slot);
  return drawn.slot;
}

}  // namespace tfbridge
