#include "ids.h"

#include <utility>

namespace tfbridge {
namespace {

constexpr uint64_t kA = 0xc3a5c85c97cb3127, kB = 0xb492b66fbe98f273, kC = 0x9ae16a3b2f90404f;

uint64_t turned(uint64_t value, int bits) { return value >> bits | value << (64 - bits); }
uint64_t folded(uint64_t value) { return value ^ value >> 47; }
uint64_t word(const uint8_t* at) { return load<uint64_t>(at); }

uint64_t joined(uint64_t low, uint64_t high, uint64_t factor) {
  return folded((high ^ folded((low ^ high) * factor)) * factor) * factor;
}

// Sixteen bytes from each end of a stretch, before they are joined.
struct Halves {
  uint64_t low, high;

  Halves(uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t salt)
      : low(turned(a + b, 43) + turned(c, 30) + d), high(a + turned(b + salt, 18) + c) {}
};

uint64_t of_up_to_64(Span text) {
  const uint8_t *start = text.data, *end = text.end();
  const uint64_t size = text.size, factor = kC + 2 * size;
  if (size == 0) return kC;
  if (size < 4) {
    const uint64_t front = start[0] + (start[size / 2] << 8), back = size + (end[-1] << 2);
    return folded(front * kC ^ back * kA) * kC;
  }
  if (size < 8) {
    return joined(size + (uint64_t{load<uint32_t>(start)} << 3), load<uint32_t>(end - 4), factor);
  }
  if (size <= 16) {
    const uint64_t front = word(start) + kC, back = word(end - 8);
    return joined(turned(back, 37) * factor + front, (turned(front, 25) + back) * factor, factor);
  }
  const uint64_t front = word(start) * (size <= 32 ? kB : kC);
  const Halves outer(front, word(start + 8), word(end - 8) * factor, word(end - 16) * kC, kC);
  const uint64_t hash = joined(outer.low, outer.high, factor);
  if (size <= 32) return hash;
  const Halves inner(word(start + 16) * factor, word(start + 24),
                     (outer.low + word(end - 32)) * factor, (hash + word(end - 24)) * factor,
                     front);
  return joined(inner.low, inner.high, factor);
}

struct Lane {
  uint64_t low = 0, high = 0;

  void absorb(const uint8_t* bytes, uint64_t first, uint64_t second) {
    const uint64_t start = first + word(bytes), last = word(bytes + 24);
    const uint64_t sum = start + word(bytes + 8) + word(bytes + 16);
    low = sum + last;
    high = turned(second + start + last, 21) + turned(sum, 44) + start;
  }
};

uint64_t of_longer(Span text) {
  constexpr uint64_t kSeed = 81;
  uint64_t x = kSeed * kC + word(text.data), y = kSeed * kB + 113, z = folded(y * kC + 113) * kC;
  Lane front, back;
  const auto absorb = [&](const uint8_t* block, uint64_t factor, uint64_t weight) {
    x = turned(x + y + front.low + word(block + 8), 37) * factor ^ back.high * weight;
    y = turned(y + front.high + word(block + 48), 42) * factor + front.low * weight +
        word(block + 40);
    z = turned(z + back.low, 33) * factor;
    front.absorb(block, front.high * factor, x + back.low);
    back.absorb(block + 32, z + back.high, y + word(block + 16));
    std::swap(x, z);
  };
  for (size_t at = 0; at + 64 < text.size; at += 64) absorb(text.data + at, kB, 1);
  const uint64_t factor = kB + ((z & 255) << 1);
  back.low += (text.size - 1) & 63;
  front.low += back.low;
  back.low += front.low;
  absorb(text.end() - 64, factor, 9);
  return joined(joined(front.low, back.low, factor) + folded(y) * kA + z,
                joined(front.high, back.high, factor) + x, factor);
}

}  // namespace

uint64_t fingerprint(Span text) { return text.size <= 64 ? of_up_to_64(text) : of_longer(text); }

uint64_t Vocabulary::slot_of(Span text, uint64_t hash) const {
  for (uint64_t at = home(hash);; at = at + 1 < slot_count ? at + 1 : 0) {
    const uint64_t slot = slots[at];
    if (!slot) return at;
    if (slot >> 32 != static_cast<uint32_t>(hash)) continue;
    const Span found = word(static_cast<uint32_t>(slot) - 1);
    if (found.size == text.size && (!text.size || !std::memcmp(found.data, text.data, text.size))) {
      return at;
    }
  }
}

int64_t index_words(const Vocabulary& vocabulary, uint64_t words, uint64_t* slots) {
  for (uint64_t number = 0; number < words; ++number) {
    const Span text = vocabulary.word(number);
    const uint64_t hash = fingerprint(text), at = vocabulary.slot_of(text, hash);
    if (slots[at]) return static_cast<int64_t>(number);
    slots[at] = hash << 32 | (number + 1);
  }
  return -1;
}

}  // namespace tfbridge
