#include "varint.h"

#include "wire.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace tfbridge {
namespace {

bool decode_one_by_one(Span run, int64_t* out, size_t count) {
  Wire wire(run);
  for (size_t i = 0; i < count; ++i) {
    uint64_t value;
    if (!wire.varint(value)) return false;
    out[i] = static_cast<int64_t>(value);
  }
  return wire.done();
}

#if defined(__x86_64__)
// For each set of starting positions in an 8-byte window, the byte shuffle that puts each value's
// first four bytes in a lane of its own.
struct Spreads {
  alignas(32) uint8_t table[256][32] = {};

  constexpr Spreads() {
    for (int starts = 0; starts < 256; ++starts) {
      int next = 0;
      for (int position = 0; position < 8; ++position) {
        if (!(starts >> position & 1)) continue;
        for (int byte = 0; byte < 4; ++byte) table[starts][next++] = position + byte;
      }
      while (next < 32) table[starts][next++] = 128;
    }
  }
};
constexpr Spreads kSpreads;

// Decodes the values that start in each 8-byte window. The stride is fixed, so no window waits for
// the one before. Values above 28 bits send their window to the scalar reader.
TFBRIDGE_AVX2 bool decode_windows(Span run, int64_t* out, size_t count) {
  const uint8_t* at = run.data;
  int64_t* const out_end = out + count;
  unsigned continued = 0;  // whether the window opens in the middle of a value
  // Masks and labels are all small.
  for (; run.end() - at >= 32 && out_end - out >= 32; at += 32, out += 32) {
    if (_mm256_movemask_epi8(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(at)))) break;
    for (int i = 0; i < 32; i += 4) {
      const __m256i four = _mm256_cvtepu8_epi64(_mm_loadu_si32(at + i));
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + i), four);
    }
  }
  for (; run.end() - at >= 16 && out_end - out >= 8; at += 8) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(at));
    const unsigned more = _mm_movemask_epi8(bytes);
    const unsigned starts = ~(more << 1 | continued) & 255;
    continued = more >> 7 & 1;
    const unsigned pairs = more & more >> 1;
    if (pairs & pairs >> 2 & starts) {
      for (unsigned left = starts; left; left &= left - 1) {
        const uint8_t* first = at + __builtin_ctz(left);
        uint64_t value;
        if (!Wire({first, static_cast<size_t>(run.end() - first)}).varint(value)) return false;
        *out++ = static_cast<int64_t>(value);
      }
      continue;
    }
    const auto* spread = reinterpret_cast<const __m256i*>(kSpreads.table[starts]);
    __m256i lanes = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytes), *spread);
    const __m256i ends = _mm256_andnot_si256(lanes, _mm256_set1_epi8(-128));
    const __m256i own = _mm256_xor_si256(ends, _mm256_sub_epi32(ends, _mm256_set1_epi32(1)));
    lanes = _mm256_and_si256(_mm256_and_si256(lanes, own), _mm256_set1_epi8(127));
    lanes = _mm256_maddubs_epi16(_mm256_set1_epi16(static_cast<int16_t>(0x8001)), lanes);
    lanes = _mm256_madd_epi16(lanes, _mm256_set1_epi32(0x40000001));
    auto* wide = reinterpret_cast<__m256i*>(out);
    _mm256_storeu_si256(wide, _mm256_cvtepu32_epi64(_mm256_castsi256_si128(lanes)));
    _mm256_storeu_si256(wide + 1, _mm256_cvtepu32_epi64(_mm256_extracti128_si256(lanes, 1)));
    out += __builtin_popcount(starts);
  }
  while (continued && at < run.end()) continued = *at++ >> 7;
  return decode_one_by_one({at, static_cast<size_t>(run.end() - at)}, out, out_end - out);
}

TFBRIDGE_AVX512 inline void store_widened(__m512i values, size_t count, int64_t* out) {
  const unsigned wanted = _bzhi_u32(0xffff, static_cast<unsigned>(count));
  const __m256i halves[] = {_mm512_maskz_extracti64x4_epi64(15, values, 0),
                            _mm512_maskz_extracti64x4_epi64(15, values, 1)};
  _mm512_mask_storeu_epi64(out, wanted & 255, _mm512_maskz_cvtepu32_epi64(255, halves[0]));
  _mm512_mask_storeu_epi64(out + 8, wanted >> 8, _mm512_maskz_cvtepu32_epi64(255, halves[1]));
}

// Decodes the values that end in the next 64 bytes, 16 at a time. At a value above 28 bits, or at
// anything malformed, it leaves the rest to `decode_windows`.
TFBRIDGE_AVX512 bool decode_lines(Span run, int64_t* out, size_t count) {
  const __m512i lane_numbers =
      _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
  const __m512i in_each_byte = _mm512_mullo_epi32(lane_numbers, _mm512_set1_epi32(0x01010101));
  const __m512i within_lane = _mm512_set1_epi32(0x03020100);
  const __m512i positions =
      _mm512_add_epi8(_mm512_mullo_epi32(lane_numbers, _mm512_set1_epi32(0x04040404)), within_lane);
  while (run.size) {
    const uint64_t present = _bzhi_u64(~uint64_t{0}, run.size < 64 ? run.size : 64);
    const __m512i bytes = _mm512_maskz_loadu_epi8(present, run.data);
    const uint64_t more = _mm512_movepi8_mask(bytes), ends = present & ~more;
    const uint64_t pairs = more & more >> 1;
    const size_t found = __builtin_popcountll(ends);
    if (!found || found > count || pairs & pairs >> 2) return decode_windows(run, out, count);
    if (found == 64) {
      for (size_t i = 0; i < 64; i += 8) {
        const __m128i eight = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(run.data + i));
        _mm512_storeu_si512(out + i, _mm512_maskz_cvtepu8_epi64(255, eight));
      }
    } else {
      const __m512i starts = _mm512_maskz_compress_epi8(ends << 1 | 1, positions);
      for (size_t done = 0; done < found; done += 16) {
        const __m512i wanted = _mm512_add_epi8(in_each_byte, _mm512_set1_epi8(done));
        const __m512i places = _mm512_maskz_permutexvar_epi8(~0ull, wanted, starts);
        __m512i lanes =
            _mm512_maskz_permutexvar_epi8(~0ull, _mm512_add_epi8(places, within_lane), bytes);
        const __m512i last_bytes = ~lanes & _mm512_set1_epi8(-128);
        lanes &= (last_bytes ^ _mm512_sub_epi32(last_bytes, _mm512_set1_epi32(1))) &
                 _mm512_set1_epi8(127);
        lanes = _mm512_maddubs_epi16(_mm512_set1_epi16(static_cast<int16_t>(0x8001)), lanes);
        lanes = _mm512_madd_epi16(lanes, _mm512_set1_epi32(0x40000001));
        store_widened(lanes, found - done, out + done);
      }
    }
    const size_t used = 64 - __builtin_clzll(ends);
    run = {run.data + used, run.size - used};
    out += found, count -= found;
  }
  return count == 0;
}
#endif

}  // namespace

int64_t count_varints(Span run) {
  if (run.size && run.end()[-1] >= 128) return -1;
  constexpr uint64_t kOnes = 0x0101010101010101;
  int64_t count = 0;
  size_t at = 0;
  for (; at + 8 <= run.size; at += 8) {
    count += (~load<uint64_t>(run.data + at) >> 7 & kOnes) * kOnes >> 56;
  }
  for (; at < run.size; ++at) count += run.data[at] < 128;
  return count;
}

bool decode_varints(Span run, int64_t* out, size_t count) {
#if defined(__x86_64__)
  if (count >= 8 && has_avx512()) return decode_lines(run, out, count);
  if (count >= 8 && has_avx2()) return decode_windows(run, out, count);
#endif
  return decode_one_by_one(run, out, count);
}

void append_varint(uint64_t value, std::string& out) {
  for (; value >= 128; value >>= 7) out.push_back(static_cast<char>(value | 128));
  out.push_back(static_cast<char>(value));
}

}  // namespace tfbridge
