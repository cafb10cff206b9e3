// Weighted draws among a mix's inputs, counted in bulk so that any one can be found later.
#pragma once

#include <vector>

#include "base.h"

namespace tfbridge {

// Draw n picks the first input whose entry in `ends` exceeds the last entry times word n of the
// Philox stream, as a fraction. These are the draws from `start` on: `most` of them, or those
// before the first that would take more from an input than its limit.
class Draws {
 public:
  Draws(uint64_t seed, uint64_t stream, const std::vector<double>& ends, uint64_t start,
        size_t most, const std::vector<int64_t>& limits);

  size_t size() const { return size_; }
  const std::vector<int64_t>& counts() const { return counts_; }
  // The input that ran out, or -1.
  int64_t short_input() const { return short_input_; }

  // For each position, its input and how many earlier draws picked that one.
  void find(const std::vector<int64_t>& positions, int64_t* inputs, int64_t* ranks) const;

 private:
  const uint32_t* words(size_t stretch, std::vector<uint32_t>& room) const;
  size_t pick(uint32_t word) const;
  void count(const uint32_t* words, size_t size, int64_t* counts) const;

  uint64_t seed_, stream_, start_;
  std::vector<uint32_t> last_words_;  // the greatest that picks each input, after `first_input_`
  size_t first_input_ = 0, stretch_size_, size_ = 0;
  int64_t short_input_ = -1;
  std::vector<int64_t> counts_, before_;  // `before_` has the counts at the start of each stretch
};

}  // namespace tfbridge
