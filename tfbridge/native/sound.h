// Has libsndfile decode from memory. Through soundfile, each of its reads would take the GIL.
#pragma once

#include "base.h"

namespace tfbridge {

// The addresses of sf_open_virtual, sf_seek, sf_readf_float, sf_error and sf_close.
struct SoundLibrary {
  uintptr_t open, seek, read, error, close;
};

// libsndfile's SF_INFO.
struct SoundHeader {
  int64_t frames;
  int rate, channels, format, sections, seekable;
};

class Sound {
 public:
  Sound(SoundLibrary library, Span bytes);
  Sound(const Sound&) = delete;
  ~Sound();

  bool is_open() const { return handle_; }
  const SoundHeader& header() const { return header_; }
  // How many frames it gave, or -1 if the decoder met a fault.
  int64_t read(float* out, int64_t frames);

 private:
  SoundLibrary library_;
  Span bytes_;
  int64_t place_ = 0;
  SoundHeader header_{};
  void* handle_;
};

}  // namespace tfbridge
