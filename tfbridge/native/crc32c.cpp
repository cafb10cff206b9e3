#include "crc32c.h"

#include <array>

#if defined(__x86_64__)
#include <immintrin.h>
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

constexpr uint32_t after_zero_bits(uint32_t crc, size_t count) {
  for (size_t bit = 0; bit < count; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0x82F63B78u : 0);
  return crc;
}

// The CRC is linear, so a byte's effect is the XOR of its bits' effects.
Table effects(int shift, size_t zero_bytes) {
  Table table{};
  for (uint32_t bit = 1; bit < 256; bit *= 2) {
    const uint32_t effect = after_zero_bits(bit << shift, 8 * zero_bytes);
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

#if defined(__x86_64__)
constexpr size_t kFoldedBytes = 256;

// Carry-less multiplication moves 64 bytes forward by `kDistance`, to be added to the bytes there,
// without changing the CRC of the whole.
template <size_t kDistance>
TFBRIDGE_AVX512 inline __m512i fold(__m512i earlier, __m512i later) {
  constexpr int64_t kLow = after_zero_bits(1u << 31, 8 * kDistance + 31);
  constexpr int64_t kHigh = after_zero_bits(1u << 31, 8 * kDistance - 33);
  const __m512i factors = _mm512_set4_epi64(kHigh, kLow, kHigh, kLow);
  return _mm512_clmulepi64_epi128(earlier, factors, 0x00) ^
         _mm512_clmulepi64_epi128(earlier, factors, 0x11) ^ later;
}

TFBRIDGE_AVX512 uint32_t folded(uint32_t crc, const uint8_t* at, size_t size) {
  __m512i lanes[4];
  for (int i = 0; i < 4; ++i) lanes[i] = _mm512_loadu_si512(at + 64 * i);
  lanes[0] ^= _mm512_maskz_set1_epi32(1, static_cast<int>(crc));
  const uint8_t* const end = at + size;
  for (at += 256; end - at >= 256; at += 256) {
    for (int i = 0; i < 4; ++i) lanes[i] = fold<256>(lanes[i], _mm512_loadu_si512(at + 64 * i));
  }
  __m512i last = fold<64>(fold<128>(lanes[0], lanes[2]), fold<128>(lanes[1], lanes[3]));
  for (; end - at >= 64; at += 64) last = fold<64>(last, _mm512_loadu_si512(at));
  uint64_t words[8], sum = 0;
  _mm512_storeu_si512(words, last);
  for (const uint64_t word : words) sum = CRC_WORD(sum, word);
  return hardware(sum, at, end - at);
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
#if defined(__x86_64__)
  if (bytes.size >= kFoldedBytes && has_avx512()) return ~folded(~0u, bytes.data, bytes.size);
#endif
#ifdef CRC_TARGET
  if (has_hardware_crc()) return ~hardware(~0u, bytes.data, bytes.size);
#endif
  return ~portable(~0u, bytes.data, bytes.size);
}

}  // namespace tfbridge
