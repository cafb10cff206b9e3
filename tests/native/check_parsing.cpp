#include "agree.h"
#include "samples.h"

namespace tfbridge {
namespace {

Bytes damaged(Draws& draws, Bytes input) {
  const size_t at = draws.below(input.size());
  switch (draws.below(4)) {
    case 0:
      return input.substr(0, at);
    case 1:
      return input.erase(at, 1);
    case 2:
      return input.insert(at, 1 + draws.below(12), '\xff');
    default:
      input[at] ^= 1 << draws.below(8);
      return input;
  }
}

void check_crc(Draws& draws) {
  CHECK(plain::crc32c("123456789") == 0xE3069283);
  // Every length up to three folds, then around the multiples of the widest three lanes.
  for (size_t size = 0; size < 800; ++size) crc_agrees(draws.bytes(size));
  for (const size_t size : {3071, 3072, 3073, 3072 + 336, 6144, 6144 + 343, 70001}) {
    crc_agrees(draws.bytes(size));
  }
}

void check_varints(Draws& draws) {
  for (int count = 0; count < 1000; ++count) {
    const Bytes run = sample_varints(draws, count % 200);
    varints_agree(run);
    if (!run.empty()) varints_agree(damaged(draws, run));
  }
  // A value of each length, and one too long, across each edge of a vector.
  for (size_t before = 0; before < 70; ++before) {
    for (size_t length = 1; length <= 11; ++length) {
      varints_agree(Bytes(before, 1) + Bytes(length - 1, '\xd5') + Bytes(1 + before % 3 * 9, 1));
    }
  }
}

void check_framing(Draws& draws) {
  for (int round = 0; round < 100; ++round) {
    const Bytes input = sample_file(draws);
    CHECK(framing_agrees(input) > 0);
    framing_agrees(damaged(draws, input));
  }
  for (const uint64_t length : {uint64_t{INT32_MAX}, uint64_t{INT32_MAX} + 1, ~uint64_t{15}}) {
    CHECK(framing_agrees("\1" + bytes_of(length) + Bytes(20, 0)) == 0);
  }
}

void check_examples(Draws& draws, bool sequences) {
  int accepted = 0, refused = 0;
  for (int round = 0; round < 300; ++round) {
    const Bytes input = sample_batch(draws, sequences);
    accepted += examples_agree(input, sequences);
    for (int turn = 0; turn < 3; ++turn)
      refused += !examples_agree(damaged(draws, input), sequences);
  }
  CHECK(accepted == 300 && refused > 300);
}

}  // namespace

void check_parsing() {
  Draws draws;
  check_crc(draws);
  check_varints(draws);
  check_framing(draws);
  check_examples(draws, false);
  check_examples(draws, true);
}

}  // namespace tfbridge
