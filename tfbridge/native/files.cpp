#include "files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <numeric>
#include <tuple>

#include "framing.h"

namespace tfbridge {
namespace {

constexpr int64_t kMaxCallBytes = 1 << 18;  // so that what was read is still cached when checked
constexpr size_t kMaxPieces = 1000;         // below IOV_MAX

constexpr size_t kFewRanges = 256;

constexpr int64_t kBlockBytes = 1 << 18;
constexpr int64_t kSmallRecord = 1 << 13;  // blocks overlap by this much, so none is split
constexpr int64_t kCallsInBlock = 32, kMostCredit = 8192;

[[noreturn]] void fail_with_errno(int64_t row) { throw Fault{row, "errno", -1, errno}; }

int64_t modified_ns(const struct stat& status) {
#if defined(__APPLE__)
  const timespec& time = status.st_mtimespec;
#else
  const timespec& time = status.st_mtim;
#endif
  return int64_t{time.tv_sec} * 1000000000 + time.tv_nsec;
}

void check_unchanged(int descriptor, const File& file, int64_t row) {
  struct stat status;
  if (fstat(descriptor, &status) != 0) fail_with_errno(row);
  if (status.st_size != file.size || modified_ns(status) != file.modified_ns) {
    throw Fault{row, "changed"};
  }
}

ssize_t read_at(int descriptor, uint8_t* out, size_t size, int64_t start) {
#if defined(__linux__) && defined(__LP64__)
  // glibc's pread spends two atomic operations a call on being a cancellation point.
  return syscall(SYS_pread64, descriptor, out, size, start);
#else
  return pread(descriptor, out, size, start);
#endif
}

void read_whole(int descriptor, const Range& range) {
  for (int64_t done = 0; done < range.size;) {
    const int64_t step = std::min<int64_t>(range.size - done, 1 << 30);
    const ssize_t got = read_at(descriptor, range.out + done, step, range.start + done);
    if (got == 0) throw Fault{range.row, "short"};
    if (got < 0 && errno != EINTR) fail_with_errno(range.row);
    if (got > 0) done += got;
  }
}

// Reads the first range and as many close neighbours as one call can take; returns the next.
Range* read_neighbours(int descriptor, Range* first, Range* end) {
  uint8_t discarded[kMaxGap];
  iovec pieces[kMaxPieces];
  size_t count = 0;
  int64_t position = first->start;
  Range* next = first;
  for (; next != end && count + 2 <= kMaxPieces; ++next) {
    const int64_t gap = next->start - position;
    if (gap < 0 || gap > kMaxGap || position - first->start > kMaxCallBytes) break;
    if (gap) pieces[count++] = {discarded, static_cast<size_t>(gap)};
    if (!gap && count && next[-1].out + next[-1].size == next->out) {
      pieces[count - 1].iov_len += next->size;
    } else {
      pieces[count++] = {next->out, static_cast<size_t>(next->size)};
    }
    position = next->start + next->size;
  }
  if (next - first > 1 && preadv(descriptor, pieces, static_cast<int>(count), first->start) ==
                              position - first->start) {
    return next;
  }
  // One at a time also finds which range is at fault.
  for (; first != next; ++first) read_whole(descriptor, *first);
  return next;
}

// Stable, by a key that is not negative. Digits that all the ranges share cost nothing.
void radix_sort(std::vector<Range>& ranges, std::vector<Range>& spare, int64_t Range::* key) {
  constexpr int kBits = 9, kDigits = 1 << kBits;
  uint64_t varying = 0;
  for (const Range& range : ranges) varying |= range.*key ^ ranges[0].*key;
  for (int shift = 0; shift < 64 && varying >> shift; shift += kBits) {
    shift += __builtin_ctzll(varying >> shift);
    const auto digit = [=](const Range& range) { return range.*key >> shift & (kDigits - 1); };
    size_t places[kDigits] = {};
    for (const Range& range : ranges) ++places[digit(range)];
    std::exclusive_scan(places, places + kDigits, places, size_t{0});
    for (const Range& range : ranges) spare[places[digit(range)]++] = range;
    ranges.swap(spare);
  }
}

// Calls visit(first, last) for each run of ranges as soon as it has been read.
template <class Visit>
void read_runs(const std::vector<File>& files, BlockCache& cache, std::vector<Range>& ranges,
               size_t batch, std::vector<Block>* lent, Visit visit) {
  sort_by_place(ranges);
  // A damaged file can give any address, and a far one would overflow sums and the cache's keys.
  for (const Range& range : ranges) {
    if (range.size > files[range.file].size - range.start) throw Fault{range.row, "short"};
  }
  cache.note_batch(ranges.size());
  Range* const end = ranges.data() + ranges.size();
  for (Range* next = ranges.data(); next != end;) {
    Range* const file_end =
        std::find_if(next, end, [&](const Range& range) { return range.file != next->file; });
    const File& file = files[next->file];
    const OpenFile opened(file, next->row);
    const int descriptor = opened.descriptor();
    if (file.descriptor < 0) opened.check_unchanged();  // before any of it is cached
    try {
      while (next != file_end) {
        Range* const first = next;
        next = cache.serve(descriptor, first, file_end, batch, lent);
        if (next == first) next = read_neighbours(descriptor, first, file_end);
        visit(first, next);
      }
    } catch (const Fault& fault) {
      check_unchanged(descriptor, file, fault.row);  // a change looks like damage
      throw;
    }
    // Afterwards, since it may have been overwritten in place at any moment.
    check_unchanged(descriptor, file, file_end[-1].row);
  }
}

}  // namespace

OpenFile::OpenFile(const File& file, int64_t row)
    : file_(file), row_(row), descriptor_(file.descriptor) {
  if (descriptor_ < 0) descriptor_ = open(file.path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ < 0) fail_with_errno(row);
}

OpenFile::~OpenFile() {
  if (descriptor_ != file_.descriptor) close(descriptor_);
}

void OpenFile::read(int64_t start, int64_t size, uint8_t* out) const {
  read_whole(descriptor_, {0, start, size, out, row_});
}

void OpenFile::check_unchanged() const { tfbridge::check_unchanged(descriptor_, file_, row_); }

void BlockCache::earn(int64_t calls_saved) {
  if (credit_.load(std::memory_order_relaxed) < kMostCredit) credit_ += calls_saved;
}

size_t BlockCache::vacate(std::unique_lock<std::mutex>& lock) {
  for (size_t tries = 0; tries < kSlots; ++tries) {
    const size_t place = oldest_++ % kSlots;
    Slot& slot = slots_[place];
    std::unique_lock own(slot.mutex);
    if (slot.bytes.use_count() > 1) continue;
    std::atomic_thread_fence(std::memory_order_acquire);  // after the last borrower's reads
    if (!slot.bytes) slot.bytes.reset(new uint8_t[kBlockBytes + kSmallRecord]);
    lock = std::move(own);
    return place;
  }
  return kSlots;
}

Range* BlockCache::serve(int descriptor, Range* first, Range* end, size_t batch,
                         std::vector<Block>* lent) {
  const int64_t block = first->start / kBlockBytes, start = block * kBlockBytes;
  int64_t wanted = 0;
  const Range* last = first;
  for (; last != end && last->start < start + kBlockBytes && last->size <= kSmallRecord; ++last) {
    wanted += last->size;
  }
  if (last == first) return first;
  const uint64_t key = static_cast<uint64_t>(first->file + 1) << 32 | block;
  size_t place = 0;
  while (place < kSlots && keys_[place].load(std::memory_order_relaxed) != key) ++place;
  std::unique_lock<std::mutex> lock;
  if (place < kSlots) {
    lock = std::unique_lock(slots_[place].mutex);
  } else {
    // Ranges that lie side by side are read best straight into their place.
    const bool scattered = 2 * wanted < last[-1].start - first->start;
    // A large batch also meets a buffer's stragglers, whose blocks would push out better ones.
    const bool busy = last - first >= std::clamp<int64_t>(batch / 256, 3, kCallsInBlock);
    if (!scattered || !busy || credit_ < kCallsInBlock) return first;
    credit_ -= kCallsInBlock;
    if ((place = vacate(lock)) == kSlots) return first;
    keys_[place] = key;
    slots_[place].size =
        read_at(descriptor, slots_[place].bytes.get(), kBlockBytes + kSmallRecord, start);
  }
  const Slot& slot = slots_[place];
  if (keys_[place] != key) return first;  // another thread replaced it meanwhile
  if (lent) lent->push_back(slot.bytes);
  Range* next = first;
  for (; next != last && next->start + next->size <= start + slot.size; ++next) {
    uint8_t* const cached = &slot.bytes[next->start - start];
    if (lent) {
      next->out = cached;
    } else {
      std::memcpy(next->out, cached, next->size);
    }
  }
  earn(next - first);
  return next;
}

void sort_by_place(std::vector<Range>& ranges) {
  const auto is_before = [](const Range& a, const Range& b) {
    return std::tie(a.file, a.start) < std::tie(b.file, b.start);
  };
  if (std::is_sorted(ranges.begin(), ranges.end(), is_before)) return;
  if (ranges.size() < kFewRanges) return std::sort(ranges.begin(), ranges.end(), is_before);
  std::vector<Range> spare(ranges.size());
  radix_sort(ranges, spare, &Range::start);
  radix_sort(ranges, spare, &Range::file);
}

void read_ranges(const std::vector<File>& files, BlockCache& cache, std::vector<Range> ranges) {
  read_runs(files, cache, ranges, ranges.size(), nullptr, [](Range*, Range*) {});
}

std::vector<Span> read_payloads(const std::vector<File>& files, BlockCache& cache,
                                std::vector<Range> ranges, size_t batch, std::vector<Block>& lent) {
  std::vector<Span> payloads(ranges.size());
  read_runs(files, cache, ranges, batch, &lent, [&](const Range* range, const Range* last) {
    for (; range != last; ++range) {
      if (range + 1 != last) prefetch({range[1].out, static_cast<size_t>(range[1].size)});
      const Span frame{range->out, static_cast<size_t>(range->size)};
      payloads[range->row] = checked_payload(frame, range->row);
    }
  });
  return payloads;
}

}  // namespace tfbridge
