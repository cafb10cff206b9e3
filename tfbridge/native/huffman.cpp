#include "huffman.h"

#include <algorithm>
#include <numeric>

namespace tfbridge {
namespace {

constexpr int kBaseline = 0xC0, kExtended = 0xC1, kTables = 0xC4, kFirstRestart = 0xD0;
constexpr int kScan = 0xDA, kQuantisation = 0xDB, kInterval = 0xDD, kFirstApp = 0xE0;

constexpr uint8_t kEndOfBlock = 128;  // as a number of zeros
constexpr size_t kMostBlocks = 10;
// Reading is checked once for each MCU, so one can run this far past the data.
constexpr size_t kSpareBytes = kMostBlocks * 64 * 4 + 32;

struct ZigZag {
  uint8_t places[64] = {};

  constexpr ZigZag() {
    for (int diagonal = 0, next = 0; diagonal < 15; ++diagonal) {
      for (int step = 0; step <= diagonal; ++step) {
        const int row = diagonal % 2 ? step : diagonal - step, column = diagonal - row;
        if (row < 8 && column < 8) places[next++] = static_cast<uint8_t>(8 * row + column);
      }
    }
  }
};
constexpr ZigZag kZigZag;

size_t two_bytes(const uint8_t* at) { return size_t{at[0]} << 8 | at[1]; }

// The next bits stand highest. After `top_up` there are 56, and a symbol takes at most 31, so the
// next code can be looked up without waiting for more.
struct Bits {
  const uint8_t* next;
  uint64_t held = 0;
  uint64_t count = 0;

  void top_up() {
    held |= __builtin_bswap64(load<uint64_t>(next)) >> count;
    next += (63 - count) >> 3;
    count |= 56;
  }
  void drop(unsigned bits) { held <<= bits, count -= bits; }
};

}  // namespace

bool HuffmanScan::Table::build(const uint8_t* counts, const uint8_t* values, bool is_ac) {
  quick.fill({});
  int32_t code = 0, place = 0;
  for (int length = 1; length <= 16; ++length, code *= 2) {
    shifts[length] = place - code;
    ends[length] = code + counts[length - 1];
    if (ends[length] >= 1 << length) return false;
    for (; code < ends[length]; ++code, ++place) {
      const int zeros = values[place] >> 4, size = values[place] & 15;
      if (zeros && !is_ac) return false;
      const bool is_end = is_ac && !size && zeros != 15;
      symbols[place] = {static_cast<uint8_t>(length + size),
                        static_cast<uint8_t>(is_end ? kEndOfBlock : zeros),
                        static_cast<uint16_t>((1 << size) - 1)};
      if (const int spare = kQuickBits - length; spare >= 0) {
        std::fill_n(&quick[code << spare], 1 << spare, symbols[place]);
      }
    }
  }
  return is_built = true;
}

HuffmanScan::Symbol HuffmanScan::Table::of_long_code(uint64_t bits) const {
  for (int length = kQuickBits + 1; length <= 16; ++length) {
    const auto code = static_cast<int32_t>(bits >> (64 - length));
    if (code < ends[length]) return symbols[code + shifts[length]];
  }
  return {};
}

bool HuffmanScan::open(Span header, Span rest) {
  Span frame;
  for (const uint8_t* at = header.data + 2; header.end() - at >= 4 && at[0] == 0xFF;) {
    const int marker = at[1];
    const size_t size = two_bytes(at + 2);
    if (size < 2 || size + 2 > static_cast<size_t>(header.end() - at)) return false;
    const Span segment{at + 4, size - 2};
    at = segment.end();
    if (marker == kScan) {
      if (at != header.end() || !choose_blocks(frame, segment)) return false;
      rest_ = rest;
      bytes_.resize(rest.size + kSpareBytes);
      return load_interval();
    }
    if (marker == kBaseline || marker == kExtended) {
      frame = segment;
    } else if (marker == kTables) {
      if (!read_tables(segment)) return false;
    } else if (marker == kInterval && segment.size == 2) {
      restart_interval_ = static_cast<int>(two_bytes(segment.data));
    } else if (marker != kQuantisation && (marker < kFirstApp || marker == 0xFF)) {
      return false;
    }
  }
  return false;
}

bool HuffmanScan::read_tables(Span segment) {
  while (segment.size > 16) {
    const int kind = segment.data[0] >> 4, number = segment.data[0] & 15;
    const uint8_t *const counts = segment.data + 1, *const values = counts + 16;
    const size_t total = std::accumulate(counts, values, size_t{0});
    if (kind > 1 || number > 3 || total > std::min<size_t>(256, segment.size - 17)) return false;
    if (!tables_[kind][number].build(counts, values, kind)) return false;
    segment = {values + total, segment.size - 17 - total};
  }
  return !segment.size;
}

bool HuffmanScan::choose_blocks(Span frame, Span scan) {
  const size_t components = frame.size < 6 ? 0 : frame.data[5];
  if (components - 1 >= last_dc_.size() || frame.data[0] != 8) return false;
  if (frame.size != 6 + 3 * components || scan.size != 4 + 2 * components) return false;
  for (size_t c = 0; c < components; ++c) {
    const uint8_t *const stored = frame.data + 6 + 3 * c, *const own = scan.data + 1 + 2 * c;
    if (own[0] != stored[0] || own[1] & 0xCC) return false;
    const Block block{&tables_[0][own[1] >> 4], &tables_[1][own[1] & 3], static_cast<int>(c)};
    if (!block.dc->is_built || !block.ac->is_built) return false;
    blocks_.insert(blocks_.end(), components > 1 ? (stored[1] >> 4) * (stored[1] & 15) : 1, block);
  }
  return blocks_.size() <= kMostBlocks;
}

// In the data, 0xFF is followed by a zero, and any other byte there makes it a marker.
bool HuffmanScan::load_interval() {
  uint8_t* out = bytes_.data();
  for (;;) {
    const auto* found = static_cast<const uint8_t*>(std::memchr(rest_.data, 0xFF, rest_.size));
    if (!found || found + 1 == rest_.end() || found[1] == 0xFF) return false;
    const bool is_marker = found[1];
    out = std::copy(rest_.data, found + !is_marker, out);
    const uint8_t* const next = is_marker ? found : found + 2;
    rest_ = {next, static_cast<size_t>(rest_.end() - next)};
    if (is_marker) break;
  }
  size_ = 8 * (out - bytes_.data()), place_ = 0;
  until_restart_ = restart_interval_, last_dc_ = {};
  return true;
}

const uint8_t* HuffmanScan::end() const { return size_ - place_ < 8 ? rest_.data : nullptr; }

bool HuffmanScan::read(int16_t* const* blocks) {
  if (restart_interval_) {
    if (!until_restart_) {
      if (!end() || rest_.data[1] != kFirstRestart + restarts_++ % 8) return false;
      rest_ = {rest_.data + 2, rest_.size - 2};
      if (!load_interval()) return false;
    }
    --until_restart_;
  }
  Bits bits{&bytes_[place_ / 8]};
  bits.top_up();
  bits.drop(place_ % 8);
  Symbol coming;
  const auto look_up = [&](const Table& table) {
    coming = table.quick[bits.held >> (64 - Table::kQuickBits)];
    bits.top_up();
  };
  size_t zeros;
  int value;
  const auto take = [&](const Table& table, const Table& next) {
    if (__builtin_expect(!coming.bits, 0)) {
      if (!(coming = table.of_long_code(bits.held)).bits) return false;
    }
    const int mask = coming.value_mask;
    zeros = coming.zeros, value = static_cast<int>(bits.held >> (64 - coming.bits)) & mask;
    bits.drop(coming.bits);
    look_up(next);
    value -= mask & (2 * value - mask) >> 31;  // one whose first bit is 0 is negative
    return true;
  };
  int16_t unwanted[64];
  for (const auto [dc_table, ac_table, component] : blocks_) {
    int16_t* const out = blocks ? *blocks++ : unwanted;
    look_up(*dc_table);
    if (!take(*dc_table, *ac_table)) return false;
    const int dc = last_dc_[component] += value;
    if ((out[0] = static_cast<int16_t>(dc)) != dc) return false;
    for (size_t k = 0;;) {
      if (!take(*ac_table, *ac_table)) return false;
      if ((k += zeros + 1) >= 63) {
        if (k == 63) out[63] = static_cast<int16_t>(value);
        if (k > 63 && zeros != kEndOfBlock) return false;
        break;
      }
      out[kZigZag.places[k]] = static_cast<int16_t>(value);
    }
  }
  place_ = 8 * (bits.next - bytes_.data()) - bits.count;
  return place_ <= size_;
}

}  // namespace tfbridge
