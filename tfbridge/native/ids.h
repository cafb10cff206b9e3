// Turns strings into ids: by their hash, or by their place in a vocabulary.
#pragma once

#include "base.h"

namespace tfbridge {

// FarmHash's Fingerprint64, whose values are frozen. TensorFlow's "fast" hash is this.
uint64_t fingerprint(Span text);

// An open-addressed table over memory that its user keeps, so that processes can share it.
struct Vocabulary {
  const uint64_t* slots = nullptr;  // 0, or 32 bits of a word's hash and then its number plus 1
  const int64_t* offsets = nullptr;
  const uint8_t* letters = nullptr;
  uint64_t slot_count = 0;  // more than there are words, and below 2**32

  Span word(uint64_t number) const {
    return {letters + offsets[number], static_cast<size_t>(offsets[number + 1] - offsets[number])};
  }
  uint64_t home(uint64_t hash) const { return (hash >> 32) * slot_count >> 32; }
  // The slot that holds the word, or the empty one where it belongs.
  uint64_t slot_of(Span text, uint64_t hash) const;
};

// Fills zeroed `slots`, which are the vocabulary's. Returns the first word that repeats, or -1.
int64_t index_words(const Vocabulary& vocabulary, uint64_t words, uint64_t* slots);

// Unknown strings get the first `buckets` ids, and the vocabulary's words those after them.
struct Ids {
  uint64_t buckets;
  Vocabulary vocabulary;

  // -1 for an unknown string, if there are no buckets.
  int64_t of(Span text) const {
    const uint64_t hash = fingerprint(text);
    const uint64_t slot = vocabulary.slots ? vocabulary.slots[vocabulary.slot_of(text, hash)] : 0;
    if (slot) return static_cast<int64_t>(buckets + static_cast<uint32_t>(slot) - 1);
    return buckets ? static_cast<int64_t>(hash % buckets) : -1;
  }
};

}  // namespace tfbridge
