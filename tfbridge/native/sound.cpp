#include "sound.h"

#include <algorithm>
#include <cstdio>

namespace tfbridge {
namespace {

// libsndfile's SF_VIRTUAL_IO.
struct Callbacks {
  int64_t (*size)(void*);
  int64_t (*seek)(int64_t, int, void*);
  int64_t (*read)(void*, int64_t, void*);
  int64_t (*write)(const void*, int64_t, void*);
  int64_t (*tell)(void*);
};

Sound& self(void* sound) { return *static_cast<Sound*>(sound); }

}  // namespace

Sound::Sound(SoundLibrary library, Span bytes) : library_(library), bytes_(bytes) {
  static Callbacks callbacks{
      [](void* sound) { return static_cast<int64_t>(self(sound).bytes_.size); },
      [](int64_t offset, int whence, void* sound) -> int64_t {
        int64_t &place = self(sound).place_, size = self(sound).bytes_.size, target;
        const int64_t base = whence == SEEK_SET ? 0 : whence == SEEK_CUR ? place : size;
        if (__builtin_add_overflow(base, offset, &target) || target < 0) return -1;
        return place = target;
      },
      [](void* out, int64_t wanted, void* sound) -> int64_t {
        int64_t &place = self(sound).place_, size = self(sound).bytes_.size;
        const int64_t count = std::min(wanted, size - place);
        if (count <= 0) return 0;
        std::memcpy(out, self(sound).bytes_.data + place, count);
        place += count;
        return count;
      },
      nullptr, [](void* sound) { return self(sound).place_; }};
  constexpr int kForReading = 0x10;
  using Open = void* (*)(Callbacks*, int, SoundHeader*, void*);
  handle_ = reinterpret_cast<Open>(library.open)(&callbacks, kForReading, &header_, this);
  // soundfile.read does so, and it changes how an MP3's samples are rounded.
  constexpr int kMpeg = 0x23;
  if (handle_ && header_.format >> 16 == kMpeg) {
    reinterpret_cast<int64_t (*)(void*, int64_t, int)>(library.seek)(handle_, 0, SEEK_SET);
  }
}

Sound::~Sound() {
  if (handle_) reinterpret_cast<int (*)(void*)>(library_.close)(handle_);
}

int64_t Sound::read(float* out, int64_t frames) {
  using Read = int64_t (*)(void*, float*, int64_t);
  const int64_t count = reinterpret_cast<Read>(library_.read)(handle_, out, frames);
  return reinterpret_cast<int (*)(void*)>(library_.error)(handle_) ? -1 : count;
}

}  // namespace tfbridge
