#include "check.h"
#include "random.h"

namespace tfbridge {
namespace {

void check_philox() {
  // TensorFlow's words for these seeds.
  const uint32_t words[] = {1992159687, 3200305987, 237021325, 2601514894, 1165454560};
  for (int start = 0; start < 5; ++start) {
    WordStream stream(87654321, 7, start);
    for (int i = start; i < 5; ++i) CHECK(stream.next() == words[i]);
  }
}

void check_permutation(uint64_t size) {
  const Permutation permutation(size, 1, 2);
  Bytes seen(size, 0);
  for (uint64_t i = 0; i < size; ++i) CHECK(!seen.at(permutation(i))++);
}

// tf.data draws a place in the buffer, and moves the oldest item into it.
void check_shuffle_buffer(int64_t capacity) {
  constexpr int64_t kItems = 100;
  ShuffleBuffer buffer(capacity, 3, 4);
  WordStream words(3, 4);
  int64_t plain[kItems], in_slot[kItems], drawn = 0;
  for (int64_t item = 0; item < kItems; ++item) {
    plain[item] = in_slot[buffer.push(1)] = item;
    for (int64_t slot; (slot = buffer.draw(item + 1 == kItems)) >= 0; ++drawn) {
      CHECK(item + 1 == kItems || item + 1 - drawn == capacity);
      std::swap(plain[drawn], plain[drawn + words.next() % (item + 1 - drawn)]);
      CHECK(in_slot[slot] == plain[drawn]);
    }
  }
  CHECK(drawn == kItems);
}

}  // namespace

void check_random() {
  check_philox();
  for (const uint64_t size : {1, 3, 256, 257, 5000}) check_permutation(size);
  for (const int64_t capacity : {1, 7, 1000}) check_shuffle_buffer(capacity);
}

}  // namespace tfbridge
