#include "draws.h"

#include <algorithm>
#include <functional>

namespace tfbridge {
namespace {

constexpr size_t kLanes = 32;
constexpr size_t kFewInputs = 24;  // up to here, comparing with each is faster than searching

// philox() for `kLanes` blocks side by side, which the compiler turns into vectors.
inline void philox_lanes(uint64_t a, uint64_t b, uint64_t first, uint32_t* out) {
  uint32_t c0[kLanes], c1[kLanes], c2[kLanes], c3[kLanes];
  for (size_t i = 0; i < kLanes; ++i) {
    c0[i] = static_cast<uint32_t>(first + i), c1[i] = static_cast<uint32_t>((first + i) >> 32);
    c2[i] = static_cast<uint32_t>(b), c3[i] = static_cast<uint32_t>(b >> 32);
  }
  uint32_t k0 = static_cast<uint32_t>(a), k1 = static_cast<uint32_t>(a >> 32);
  for (int round = 0; round < 10; ++round, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
    for (size_t i = 0; i < kLanes; ++i) {
      const uint32_t x = c0[i], y = c2[i];
      c0[i] = static_cast<uint32_t>(uint64_t{0xCD9E8D57} * y >> 32) ^ c1[i] ^ k0;
      c2[i] = static_cast<uint32_t>(uint64_t{0xD2511F53} * x >> 32) ^ c3[i] ^ k1;
      c1[i] = 0xCD9E8D57 * y, c3[i] = 0xD2511F53 * x;
    }
  }
  for (size_t i = 0; i < kLanes; ++i) {
    out[4 * i] = c0[i], out[4 * i + 1] = c1[i], out[4 * i + 2] = c2[i], out[4 * i + 3] = c3[i];
  }
}

// How many words pick an input that ends at `end`, or an earlier one.
uint64_t words_below(double end, double total) {
  uint64_t count = std::min(static_cast<uint64_t>(end / total * 0x1p32) + 2, uint64_t{1} << 32);
  while (count && (count - 1) * 0x1p-32 * total >= end) --count;
  return count;
}

}  // namespace

Draws::Draws(uint64_t seed, uint64_t stream, const std::vector<double>& ends, uint64_t start,
             size_t most, const std::vector<int64_t>& limits)
    : seed_(seed), stream_(stream), start_(start), counts_(ends.size()) {
  stretch_size_ = 4 * kLanes * (4 + ends.size() / 16);
  for (size_t input = 0; input + 1 < ends.size(); ++input) {
    const uint64_t below = words_below(ends[input], ends.back());
    below ? last_words_.push_back(static_cast<uint32_t>(below - 1)) : void(++first_input_);
  }
  std::vector<uint32_t> room;
  while (size_ < most && short_input_ < 0) {
    const uint32_t* const drawn = words(size_ / stretch_size_, room);
    before_.insert(before_.end(), counts_.begin(), counts_.end());
    const size_t length = std::min(stretch_size_, most - size_);
    count(drawn, length, counts_.data());
    if (std::equal(counts_.begin(), counts_.end(), limits.begin(), std::less_equal<>())) {
      size_ += length;
      continue;
    }
    std::copy(before_.end() - counts_.size(), before_.end(), counts_.begin());
    for (const uint32_t* word = drawn; short_input_ < 0; ++word) {
      const size_t input = pick(*word);
      if (counts_[input] >= limits[input]) {
        short_input_ = static_cast<int64_t>(input);
      } else {
        ++counts_[input], ++size_;
      }
    }
  }
}

void Draws::find(const std::vector<int64_t>& positions, int64_t* inputs, int64_t* ranks) const {
  std::vector<uint32_t> room;
  std::vector<int64_t> counts(counts_.size());
  const uint32_t* drawn = nullptr;
  size_t stretch = 0, counted = 0;
  for (const size_t position : positions) {
    const size_t place = position % stretch_size_;
    if (!drawn || position / stretch_size_ != stretch || place < counted) {
      stretch = position / stretch_size_, counted = 0;
      drawn = words(stretch, room);
      std::copy_n(&before_[stretch * counts.size()], counts.size(), counts.begin());
    }
    if (place > counted) count(drawn + counted, place - counted, counts.data());
    const size_t input = pick(drawn[place]);
    *inputs++ = static_cast<int64_t>(input), *ranks++ = counts[input]++;
    counted = place + 1;
  }
}

const uint32_t* Draws::words(size_t stretch, std::vector<uint32_t>& room) const {
  const uint64_t first = start_ + stretch * stretch_size_;
  room.resize(stretch_size_ + 4 * kLanes);
  vectorized([&] {
    for (size_t at = 0; at < stretch_size_ + first % 4; at += 4 * kLanes) {
      philox_lanes(seed_, stream_, (first + at) / 4, &room[at]);
    }
  });
  return &room[first % 4];
}

size_t Draws::pick(uint32_t word) const {
  if (last_words_.size() >= kFewInputs) {
    const auto found = std::lower_bound(last_words_.begin(), last_words_.end(), word);
    return first_input_ + (found - last_words_.begin());
  }
  size_t input = first_input_;
  for (const uint32_t last : last_words_) input += word > last;
  return input;
}

void Draws::count(const uint32_t* words, size_t size, int64_t* counts) const {
  if (last_words_.size() >= kFewInputs) {
    for (size_t i = 0; i < size; ++i) ++counts[pick(words[i])];
    return;
  }
  vectorized([&] {
    int64_t* next = counts + first_input_;
    uint32_t earlier = 0;
    for (const uint32_t last : last_words_) {
      uint32_t so_far = 0;
      for (size_t i = 0; i < size; ++i) so_far += words[i] <= last;
      *next++ += so_far - earlier, earlier = so_far;
    }
    *next += static_cast<int64_t>(size - earlier);
  });
}

}  // namespace tfbridge
