// Records that wait in buffers. Each has memory of its own, so that it keeps no other alive, and
// none is a Python object.
#pragma once

#include <deque>
#include <mutex>

#include "bind.h"

namespace tfbridge {

// Apart from its bytes, so that counting its holders misses fewer caches.
struct Record {
  uint8_t* data;
  size_t size, holders;
};

// Keeps released memory by size, for the next records. It needs no GIL.
class Shelf {
 public:
  static Shelf& get();

  // A record of each size, with one holder. All threads share a lock, so ask for many at once.
  std::vector<Record*> take(const std::vector<size_t>& sizes);
  // Each gains a holder, or loses one. They may be null.
  void share(const std::vector<Record*>& records);
  void release(std::vector<Record*> records) noexcept;
  // While a stream is being read, releasing many is left to its next `take`, which holds no GIL.
  void count_streams(int more) noexcept;

 private:
  // Those for which there is no spare get no memory.
  void reserve(const std::vector<size_t>& sizes, std::vector<Record*>& records);
  void settle() noexcept;

  int streams_ = 0;
  std::vector<std::vector<Record*>> released_;
  std::mutex mutex_;
  std::deque<Record> all_;
  std::vector<Record*> blanks_, spares_[16 * 60];
  size_t spare_bytes_ = 0, in_use_ = 0;
};

// As with an array, a slice is a view, which keeps all of its base. So do `spans`, which are only
// good until the next `pop` or `put`. Those two need the base to themselves, on one thread.
class Records {
 public:
  // Takes over one holder of each.
  explicit Records(std::vector<Record*> items = {})
      : base_(std::make_shared<Base>()), size_(items.size()) {
    base_->items = std::move(items);
  }

  size_t size() const { return size_; }
  Record*& at(size_t row) const {
    expect(row < size_, "there is no such record");
    return base_->items[start_ + row];
  }

  Records slice(const nb::slice& rows) const;
  static Records joined(const std::vector<Records>& parts);
  Records take(const Integers& rows) const;
  Records pop(const Integers& rows);
  void put(const Integers& rows, const Records& values);
  Spans spans() const;

 private:
  struct Base {
    std::vector<Record*> items;
    ~Base() { Shelf::get().release(std::move(items)); }
  };

  std::shared_ptr<Base> base_;
  size_t start_ = 0, size_;
};

}  // namespace tfbridge
