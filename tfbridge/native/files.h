// Reads many byte ranges of many files in one call. It uses pread, not mmap, so that a file cut
// short is an error and not a signal.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base.h"

namespace tfbridge {

struct File {
  std::string path;
  int descriptor = -1;  // the caller's to close; without one, each call opens the file
  int64_t size = 0, modified_ns = 0;
};

struct Range {
  int64_t file, start, size;
  uint8_t* out;
  int64_t row;
};

// Copying a gap this long costs about as much as one more system call.
constexpr int64_t kMaxGap = 4096;

// A file's own descriptor, or one for as long as this lasts. All of it throws as `read_ranges`.
class OpenFile {
 public:
  OpenFile(const File& file, int64_t row);
  OpenFile(const OpenFile&) = delete;
  ~OpenFile();

  int descriptor() const { return descriptor_; }
  void read(int64_t start, int64_t size, uint8_t* out) const;
  void check_unchanged() const;

 private:
  const File& file_;
  int64_t row_;
  int descriptor_;
};

using Block = std::shared_ptr<uint8_t[]>;

// Recently read blocks of files. A shuffle buffer takes small records from the same stretch of a
// file over many batches, and taking one from here costs a tenth of a system call.
class BlockCache {
 public:
  // Serves `first` and the ranges after it in the same block, if that block is here or is worth
  // reading. Returns the first range that it did not serve. With `lent`, nothing is copied: the
  // ranges are pointed into the block, which stays as it is while `lent` holds it.
  // `batch` is how many ranges are being read, with those that lie elsewhere.
  Range* serve(int descriptor, Range* first, Range* end, size_t batch, std::vector<Block>* lent);
  // Lets an order that rarely hits try again now and then.
  void note_batch(size_t ranges) { earn(static_cast<int64_t>(ranges / 32)); }

 private:
  struct Slot {
    std::mutex mutex;
    int64_t size = 0;
    Block bytes;
  };

  void earn(int64_t calls_saved);
  // Locks the oldest slot that is not lent, and returns its place; kSlots if all are lent.
  size_t vacate(std::unique_lock<std::mutex>& lock);

  static constexpr size_t kSlots = 128;
  std::array<Slot, kSlots> slots_;
  std::array<std::atomic<uint64_t>, kSlots> keys_{};  // each changes only under its slot's mutex
  std::atomic<size_t> oldest_{0};
  // In system calls. Reading a block spends it and hits earn it, so a uniform shuffle, which gains
  // nothing here, soon stops trying.
  std::atomic<int64_t> credit_{1024};
};

void sort_by_place(std::vector<Range>& ranges);

// Both throw Fault: "short", "changed", or "errno" with the number in `found`.
void read_ranges(const std::vector<File>& files, BlockCache& cache, std::vector<Range> ranges);

// Reads a TFRecord frame from each range, checks it while it is still in the processor's cache, and
// returns each row's payload. That lies in the range's `out`, or in a block added to `lent`. The
// ranges may be a sorted part of a larger `batch`.
std::vector<Span> read_payloads(const std::vector<File>& files, BlockCache& cache,
                                std::vector<Range> ranges, size_t batch, std::vector<Block>& lent);

}  // namespace tfbridge
