#include "jpeg.h"

#include <setjmp.h>

#include <algorithm>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

#include "huffman.h"

namespace tfbridge {
namespace {

using libjpeg::Decompressor;

constexpr uint32_t kRowsAtOnce = 16;
// Chroma is interpolated between neighbours, so a cropped row is wrong near its ends.
constexpr uint32_t kCropMargin = 8;
constexpr int kEndMarker = 0xD9;
constexpr int kMostPaddingBytes = 8;  // unless they are all alike

// Damage can make a scan, or its part between restarts, seem to end early. The rest is then left
// before the next marker, as padding is, but is long and irregular.
struct LeftOver : std::invalid_argument {
  LeftOver(const char* message, const uint8_t* at) : invalid_argument(message), marker(at) {}
  const uint8_t* marker;
};

struct Declined {};

// One use of the library, whose errors become exceptions.
class Session {
 public:
  explicit Session(const libjpeg::Functions& functions) : functions_(functions) {
    state.errors = functions.std_error(&errors_);
    state.client = this;
    errors_.fail = fail;
    errors_.notify = notify;
  }
  Session(const Session&) = delete;
  ~Session() { functions_.destroy(&state); }

  // An error jumps out of `calls`, so it must hold nothing that has a destructor.
  template <class Calls>
  void run(Calls&& calls) {
    if (sigsetjmp(escape_, 0) == 0) return calls();
    if (has_declined_) throw Declined();
    if (says("Insufficient memory")) throw std::bad_alloc();
    if (says("extraneous bytes")) throw LeftOver(message_, state.input->next);
    throw std::invalid_argument(message_);
  }

  void open(const libjpeg::Interface& interface, Span data) {
    run([&] {
      functions_.create(&state, interface.version, interface.size);
      functions_.mem_src(&state, data.data, data.size);
      functions_.read_header(&state, true);
    });
  }

  // Once the library has started, and if the file suits: feeds it from a `HuffmanScan`.
  bool take_over_huffman(const libjpeg::Interface& interface, Span data) {
    const Span rest{state.input->next, state.input->left};
    if (rest.end() != data.end() || rest.size > data.size) return false;
    std::unique_ptr<HuffmanScan> scan(new HuffmanScan);
    if (!scan->open({data.data, data.size - rest.size}, rest)) return false;
    scan_ = std::move(scan);
    const auto* end = reinterpret_cast<const uint8_t*>(&state) + interface.size;
    load<libjpeg::Entropy*>(end - libjpeg::kEntropyFromEnd)->read_mcu = read_mcu;
    return true;
  }

  void finish() {
    if (scan_) {
      const uint8_t* const marker = scan_->end();
      if (!marker) throw Declined();
      state.input->left -= marker - state.input->next;
      state.input->next = marker;
    }
    run([&] { functions_.finish(&state); });
  }

  Decompressor state{};
  bool doubts_padding = false;

 private:
  [[noreturn]] static void fail(Decompressor* state) {
    Session& self = *static_cast<Session*>(state->client);
    self.errors_.format(state, self.message_);
    siglongjmp(self.escape_, 1);
  }

  static int read_mcu(Decompressor* state, int16_t* const* blocks) {
    Session& self = *static_cast<Session*>(state->client);
    if (self.scan_->read(blocks)) return true;
    self.has_declined_ = true;
    siglongjmp(self.escape_, 1);
  }

  // After most warnings, the library would go on with pixels of its own making.
  static void notify(Decompressor* state, int level) {
    if (level >= 0) return;
    Session& self = *static_cast<Session*>(state->client);
    self.errors_.format(state, self.message_);
    if (!self.is_harmless()) fail(state);
  }

  // The messages' numbers differ between builds, and their words do not.
  bool says(const char* words) const { return std::strstr(message_, words); }

  bool is_harmless() const {
    if (says("extraneous bytes")) return is_padding(errors_.numbers[0], errors_.numbers[1]);
    return says("JFIF revision") || says("Adobe color transform") || says("for sequential JPEG");
  }

  bool is_padding(int count, int marker) const {
    if (!doubts_padding || marker == kEndMarker || count <= kMostPaddingBytes) return true;
    const uint8_t* const end = state.input->next;
    return std::equal(end - 4, end - 1, end - 3);
  }

  const libjpeg::Functions& functions_;
  libjpeg::Errors errors_{};
  std::unique_ptr<HuffmanScan> scan_;
  bool has_declined_ = false;
  sigjmp_buf escape_;
  char message_[libjpeg::kMessageBytes] = "";
};

void require(bool condition, const char* problem) {
  if (!condition) throw std::out_of_range(problem);
}

}  // namespace

JpegDecoder::JpegDecoder(const Library& library, bool own_huffman)
    : own_huffman_(own_huffman && !portable_only()) {
  library.bind(functions_.std_error, "jpeg_std_error");
  library.bind(functions_.create, "jpeg_CreateDecompress");
  library.bind(functions_.destroy, "jpeg_destroy_decompress");
  library.bind(functions_.mem_src, "jpeg_mem_src");
  library.bind(functions_.read_header, "jpeg_read_header");
  library.bind(functions_.has_multiple_scans, "jpeg_has_multiple_scans");
  library.bind(functions_.start, "jpeg_start_decompress");
  library.bind(functions_.crop_scanline, "jpeg_crop_scanline");
  library.bind(functions_.skip_scanlines, "jpeg_skip_scanlines");
  library.bind(functions_.read_scanlines, "jpeg_read_scanlines");
  library.bind(functions_.finish, "jpeg_finish_decompress");
  std::string refusals;
  for (const libjpeg::Interface& one : libjpeg::kInterfaces) {
    try {
      Session session(functions_);
      session.run([&] { functions_.create(&session.state, one.version, one.size); });
      interface_ = one;
      return;
    } catch (const std::invalid_argument& refusal) {
      refusals += (refusals.empty() ? "" : "; ") + std::string(refusal.what());
    }
  }
  throw std::runtime_error(refusals);
}

JpegHeader JpegDecoder::header(Span data) const {
  Session session(functions_);
  session.open(interface_, data);
  const Decompressor& state = session.state;
  const bool adobe = load<int>(state.rest + interface_.saw_adobe_at);
  const size_t size = data.size - state.input->left;
  return {state.height, state.width, state.components, state.precision, adobe, size};
}

bool JpegDecoder::decode(Span data, JpegRegion region, int channels, bool accurate,
                         JpegRows out) const {
  try {
    if (own_huffman_) return decode_once(data, region, channels, accurate, out, Route::kOwnHuffman);
  } catch (const Declined&) {
  } catch (const LeftOver&) {
  }
  try {
    return decode_once(data, region, channels, accurate, out, Route::kDoubtingPadding);
  } catch (const LeftOver& left) {
    // The library's count includes any few bytes of padding at earlier restarts. So see whether
    // this marker's bytes can really be done without.
    std::vector<uint8_t> shorter(data.data, left.marker - (kMostPaddingBytes + 1));
    shorter.insert(shorter.end(), left.marker, data.end());
    try {
      decode_once({shorter.data(), shorter.size()}, region, channels, accurate, out, Route::kPlain);
    } catch (const std::invalid_argument&) {
      return decode_once(data, region, channels, accurate, out, Route::kPlain);
    }
    throw;
  }
}

bool JpegDecoder::decode_once(Span data, JpegRegion region, int channels, bool accurate,
                              JpegRows out, Route route) const {
  Session session(functions_);
  session.open(interface_, data);
  session.doubts_padding = route != Route::kPlain;
  Decompressor& state = session.state;
  const libjpeg::Colours of_four = state.components == 4 ? libjpeg::kCmyk : libjpeg::kRgba;
  state.out_colours = channels == 1 ? libjpeg::kGrey : channels == 3 ? libjpeg::kRgb : of_four;
  state.dct = accurate ? libjpeg::kAccurateDct : libjpeg::kFastDct;
  state.scale_numerator = 1;
  state.scale_denominator = region.reduction;
  session.run([&] { functions_.start(&state); });
  const bool is_own = route == Route::kOwnHuffman && session.take_over_huffman(interface_, data);

  const uint64_t bottom = uint64_t{region.top} + region.height;
  const uint64_t right = uint64_t{region.left} + region.width;
  require(state.out_components == channels, "the channels must be 1, 3 or 4");
  require(region.height && region.width && bottom <= state.out_height && right <= state.out_width,
          "the region is empty or outside the image");
  uint32_t left = region.left - std::min(region.left, kCropMargin);
  uint32_t width = std::min<uint32_t>(right + kCropMargin, state.out_width) - left;
  session.run([&] {
    // Where a progressive file lacks its last scans, blocks are smoothed with those beside them.
    if (functions_.has_multiple_scans(&state)) left = 0, width = state.out_width;
    if (width < state.out_width) functions_.crop_scanline(&state, &left, &width);  // widens it
    if (region.top) functions_.skip_scanlines(&state, region.top);
  });

  const size_t kept = size_t{region.width} * channels, stride = size_t{width} * channels;
  std::vector<uint8_t> wider(stride == kept ? 0 : stride * kRowsAtOnce);
  session.run([&] {
    for (uint32_t done = 0; done < region.height;) {
      uint8_t* const to = out.first + done * out.stride;
      uint8_t* rows[kRowsAtOnce];
      const uint32_t wanted = std::min(kRowsAtOnce, region.height - done);
      for (uint32_t row = 0; row < wanted; ++row) {
        rows[row] = wider.empty() ? to + row * out.stride : &wider[row * stride];
      }
      const uint32_t count = functions_.read_scanlines(&state, rows, wanted);
      for (uint32_t row = 0; row < count && !wider.empty(); ++row) {
        std::memcpy(to + row * out.stride, rows[row] + (region.left - left) * channels, kept);
      }
      done += count;
    }
  });
  if (state.next_row == state.out_height) session.finish();
  return is_own;
}

}  // namespace tfbridge
