#include "crc32c.h"

#include <array>

#if defined(__x86_64__)
#include <nmmintrin.h>
#define CRC_TARGET __attribute__((target("sse4.2")))
#define CRC_WORD _mm_crc32_u64
#define CRC_BYTE _mm_crc32_u8
#elif defined(__aarch64__)
#if defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif
#if defined(__clang__)
#define CRC_TARGET __attribute__((target("crc")))
#define CRC_WORD __builtin_arm_crc32cd
#define CRC_BYTE __builtin_arm_crc32cb
#else
#include <arm_acle.h>
#define CRC_TARGET __attribute__((target("+crc")))
#define CRC_WORD __crc32cd
#define CRC_BYTE __crc32cb
#endif
#endif

namespace tfbridge {
namespace {

using Table = std::array<uint32_t, 256>;

uint32_t after_zero_bytes(uint32_t crc, size_t count) {
  for (size_t bit = 0; bit < 8 * count; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0x82F63B78u : 0);
  return crc;
}

// The CRC is linear, so a byte's effect is the XOR of its bits' effects.
Table effects(int shift, size_t zero_bytes) {
  Table table{};
  for (uint32_t bit = 1; bit < 256; bit *= 2) {
    const uint32_t effect = after_zero_bytes(bit << shift, zero_bytes);
    for (uint32_t lower = 0; lower < bit; ++lower) table[bit + lower] = table[lower] ^ effect;
  }
  return table;
}

uint32_t portable(uint32_t crc, const uint8_t* at, size_t size) {
  static const auto tables = [] {
    std::array<Table, 8> made;
    for (size_t i = 0; i < 8; ++i) made[i] = effects(0, 8 - i);
    return made;
  }();
  for (; size >= 8; at += 8, size -= 8) {
    const uint64_t word = load<uint64_t>(at) ^ crc;
    crc = 0;
    for (size_t i = 0; i < 8; ++i) crc ^= tables[i][(word >> (8 * i)) & 255];
  }
  for (; size; ++at, --size) crc = (crc >> 8) ^ tables[7][(crc ^ *at) & 255];
  return crc;
}

#ifdef CRC_TARGET
// Carries a CRC over a fixed number of zero bytes, which is how two lanes are joined.
struct Advance {
  std::array<Table, 4> tables;

  explicit Advance(size_t bytes) {
    for (int i = 0; i < 4; ++i) tables[i] = effects(8 * i, bytes);
  }
  uint64_t operator()(uint64_t crc) const {
    return tables[0][crc & 255] ^ tables[1][(crc >> 8) & 255] ^ tables[2][(crc >> 16) & 255] ^
           tables[3][(crc >> 24) & 255];
  }
};

// The instruction takes three cycles but starts every cycle, so three lanes fill it.
template <size_t kLane>
CRC_TARGET inline uint64_t three_lanes(uint64_t crc, const uint8_t*& at, size_t& size) {
  for (; size >= 3 * kLane; at += 3 * kLane, size -= 3 * kLane) {
    static const Advance advance(kLane);
    uint64_t second = 0, third = 0;
    for (size_t i = 0; i < kLane; i += 8) {
      crc = CRC_WORD(crc, load<uint64_t>(at + i));
      second = CRC_WORD(second, load<uint64_t>(at + kLane + i));
      third = CRC_WORD(third, load<uint64_t>(at + 2 * kLane + i));
    }
    crc = advance(advance(crc) ^ second) ^ third;
  }
  return crc;
}

CRC_TARGET uint32_t hardware(uint64_t crc, const uint8_t* at, size_t size) {
  crc = three_lanes<1024>(crc, at, size);
  crc = three_lanes<112>(crc, at, size);
  for (; size >= 8; at += 8, size -= 8) crc = CRC_WORD(crc, load<uint64_t>(at));
  for (; size; ++at, --size) crc = CRC_BYTE(static_cast<uint32_t>(crc), *at);
  return static_cast<uint32_t>(crc);
}
#endif

bool cpu_has_crc() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("sse4.2");
#elif defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_CRC32;
#elif defined(__aarch64__) && defined(__APPLE__)
  return true;
#else
  return false;
#endif
}

}  // namespace

bool has_hardware_crc() {
  static const bool found = !portable_only() && cpu_has_crc();
  return found;
}

uint32_t crc32c(Span bytes) {
#ifdef CRC_TARGET
  if (has_hardware_crc()) return ~hardware(~0u, bytes.data, bytes.size);
#endif
  return ~portable(~0u, bytes.data, bytes.size);
}

}  // namespace tfbridge
