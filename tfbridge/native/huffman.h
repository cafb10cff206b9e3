// The entropy coding of a plain sequential JPEG, which is most of the time that libjpeg takes.
// This reads only flawless data. It declines all else, so that libjpeg alone judges damage.
#pragma once

#include <array>
#include <vector>

#include "base.h"

namespace tfbridge {

class HuffmanScan {
 public:
  // `header` is the file up to its first scan's data, and `rest` what follows. False unless that
  // scan holds the whole image.
  bool open(Span header, Span rest);

  // The next MCU's coefficients, into blocks of zeros; or past them, if `blocks` is null.
  bool read(int16_t* const* blocks);

  // The marker after the data, if that has all been read and no byte is left over; else null.
  const uint8_t* end() const;

 private:
  // What a code stands for: some zeros, and then a value whose bits follow the code.
  struct Symbol {
    uint8_t bits;  // of both; 0 if there is no such code
    uint8_t zeros;
    uint16_t value_mask;
  };

  struct Table {
    static constexpr int kQuickBits = 10;

    bool build(const uint8_t* counts, const uint8_t* values, bool is_ac);
    Symbol of_long_code(uint64_t bits) const;

    std::array<Symbol, 1 << kQuickBits> quick;
    std::array<Symbol, 256> symbols;
    // For each length: the first code past those that have it, and its symbol's place less it.
    std::array<int32_t, 17> ends, shifts;
    bool is_built = false;
  };

  struct Block {
    const Table *dc, *ac;
    int component;
  };

  bool read_tables(Span segment);
  bool choose_blocks(Span frame, Span scan);
  bool load_interval();

  Table tables_[2][4];
  std::vector<Block> blocks_;
  int restart_interval_ = 0, until_restart_ = 0, restarts_ = 0;
  std::array<int, 4> last_dc_{};
  Span rest_;                    // from the marker that ends `bytes_`
  std::vector<uint8_t> bytes_;   // of one interval, without their stuffing
  size_t size_ = 0, place_ = 0;  // in bits
};

}  // namespace tfbridge
