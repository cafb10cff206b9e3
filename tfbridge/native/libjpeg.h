// As much of libjpeg's binary interface as decoding needs, so that building needs no headers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tfbridge::libjpeg {

struct Decompressor;

enum Colours : int { kGrey = 1, kRgb = 2, kCmyk = 4, kRgba = 12 };
enum Dct : int { kAccurateDct = 0, kFastDct = 1 };

constexpr size_t kMessageBytes = 200;

struct Errors {
  void (*fail)(Decompressor*);
  void (*notify)(Decompressor*, int level);  // below 0 for a warning; the rest is tracing
  void (*unused_print)(Decompressor*);
  void (*format)(Decompressor*, char* message);
  void (*unused_reset)(Decompressor*);
  int code;
  int numbers[20];
  uint64_t unused[16];  // with room to spare
};

struct Input {
  const uint8_t* next;
  size_t left;
};

// Both interfaces agree up to `rest`.
struct Decompressor {
  Errors* errors;
  void* unused_managers[2];
  void* client;
  int unused_state[2];
  Input* input;
  uint32_t width, height;
  int components;
  int unused_stored_colours;
  Colours out_colours;
  uint32_t scale_numerator, scale_denominator;
  double unused_gamma;
  int unused_modes[2];
  Dct dct;
  int unused_options[9];
  uint32_t out_width, out_height;
  int unused_colour_count;
  int out_components;
  int unused_counts[2];
  void* unused_colour_map;
  uint32_t next_row;
  int unused_progress[4];
  void* unused_tables[13];
  int precision;
  void* unused_component_details;
  uint8_t rest[344];
};

// How libjpeg has begun its entropy decoder since version 6. A `Decompressor` ends with a pointer
// to it, and four to other modules.
struct Entropy {
  void* unused_start;
  int (*read_mcu)(Decompressor*, int16_t* const* blocks);
};
constexpr size_t kEntropyFromEnd = 5 * sizeof(void*);

// jpeg_CreateDecompress refuses a version or a size that is not its own.
struct Interface {
  int version;
  size_t size;
  size_t saw_adobe_at;  // in `rest`
};

// Pillow's wheels, Debian and Fedora have the first; conda, Ubuntu and Homebrew the second.
constexpr Interface kInterfaces[] = {{62, 632, 72}, {80, 656, 76}};
static_assert(sizeof(void*) != 8 || sizeof(Decompressor) == 656);

struct Functions {
  Errors* (*std_error)(Errors*);
  void (*create)(Decompressor*, int version, size_t size);
  void (*destroy)(Decompressor*);
  void (*mem_src)(Decompressor*, const uint8_t* data, unsigned long size);
  int (*read_header)(Decompressor*, int require_image);
  int (*has_multiple_scans)(Decompressor*);
  int (*start)(Decompressor*);
  void (*crop_scanline)(Decompressor*, uint32_t* left, uint32_t* width);
  uint32_t (*skip_scanlines)(Decompressor*, uint32_t count);
  uint32_t (*read_scanlines)(Decompressor*, uint8_t** rows, uint32_t count);
  int (*finish)(Decompressor*);
};

}  // namespace tfbridge::libjpeg
