// A buffer against a page that cannot be touched. ASan does not see masked vector loads and stores,
// and does not run under qemu, but this catches them anyway.
#pragma once

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include "check.h"

namespace tfbridge {

enum class Side { kEnd, kStart };

class Guarded {
 public:
  explicit Guarded(size_t size, Side side = Side::kEnd) : size_(size) {
    static const size_t page = sysconf(_SC_PAGESIZE);
    while (page << order_ < size) ++order_;
    room_ = page << order_;
    if (uint8_t*& spare = spares_[order_]) {
      start_ = spare;
      std::memcpy(&spare, start_, sizeof spare);
    } else {
      void* made = mmap(nullptr, room_ + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      CHECK(made != MAP_FAILED);
      start_ = static_cast<uint8_t*>(made) + page;
      CHECK(mprotect(start_, room_, PROT_READ | PROT_WRITE) == 0);
    }
    data_ = side == Side::kEnd ? start_ + room_ - size : start_;
    std::memset(data_, 0xA5, size);
    ASAN_POISON_MEMORY_REGION(start_, room_);
    ASAN_UNPOISON_MEMORY_REGION(data_, size);
  }
  explicit Guarded(View bytes, Side side = Side::kEnd) : Guarded(bytes.size(), side) {
    if (size_) std::memcpy(data_, bytes.data(), size_);
  }
  Guarded(const Guarded&) = delete;
  ~Guarded() {
    ASAN_UNPOISON_MEMORY_REGION(start_, room_);
    std::memcpy(start_, &spares_[order_], sizeof(uint8_t*));
    spares_[order_] = start_;
  }

  uint8_t* data() const { return data_; }
  Span span() const { return {data_, size_}; }
  View bytes() const { return view(span()); }

 private:
  // A free list for each size, since mapping costs more than most checks.
  static inline thread_local uint8_t* spares_[32] = {};

  size_t size_, room_, order_ = 0;
  uint8_t *start_, *data_;
};

}  // namespace tfbridge
