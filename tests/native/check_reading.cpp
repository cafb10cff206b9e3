#include <sys/stat.h>

#include <cerrno>
#include <list>
#include <thread>

#include "files.h"
#include "guarded.h"
#include "plain.h"

namespace tfbridge {
namespace {

// A temporary TFRecord file of two blocks and a bit, with a few records too large for the cache.
struct Written {
  Bytes bytes;
  std::vector<int64_t> offsets{0};
  FILE* stream = std::tmpfile();
  File file;

  explicit Written(Draws& draws) {
    while (bytes.size() < 550000) {
      bytes += plain::frame(draws.bytes(draws.one_in(500) ? 9000 : draws.below(200)));
      offsets.push_back(bytes.size());
    }
    CHECK(stream && write(fileno(stream), bytes.data(), bytes.size()) == offsets.back());
    struct stat status;
    CHECK(fstat(fileno(stream), &status) == 0);
#if defined(__APPLE__)
    const timespec time = status.st_mtimespec;
#else
    const timespec time = status.st_mtim;
#endif
    file = {"", fileno(stream), status.st_size, time.tv_sec * 1000000000 + time.tv_nsec};
  }
  ~Written() { std::fclose(stream); }
};

// The cache knows files by number, so many numbers for two files overflow it cheaply.
struct Shelf {
  Draws draws;
  Written written[2] = {Written(draws), Written(draws)};
  std::vector<File> files;
  BlockCache cache;

  Shelf() {
    for (int number = 0; number < 200; ++number) files.push_back(written[number % 2].file);
  }
};

// Records of one file, each at most `stride` after the one before, read when this is made.
class Batch {
 public:
  Batch(Shelf& shelf, Draws& draws, int64_t file, int64_t count, int64_t stride, bool payloads)
      : out_(1 << 19) {
    const Written& written = shelf.written[file % 2];
    std::vector<Range> ranges;
    uint8_t* out = out_.data() + out_.span().size;
    int64_t record = draws.below(written.offsets.size() - 1 - count * stride);
    for (int64_t row = 0; row < count; ++row, record += stride > 1 ? draws.below(stride + 1) : 1) {
      const int64_t start = written.offsets[record], size = written.offsets[record + 1] - start;
      // Ascending places can share a piece of one call. Descending ones start at the guard page.
      uint8_t* const place = file % 3 ? out -= size : out_.data() + start - first_start(start);
      ranges.push_back({file, start, size, place, row});
      const View frame = View(written.bytes).substr(start, size);
      expected_.push_back(payloads ? frame.substr(12, size - 16) : frame);
      found_.push_back({place, frame.size()});
    }
    if (payloads) found_ = read_payloads(shelf.files, shelf.cache, ranges, ranges.size(), lent_);
    if (!payloads) read_ranges(shelf.files, shelf.cache, ranges);
    check();
  }

  void check() const {
    for (size_t row = 0; row < expected_.size(); ++row) CHECK(view(found_[row]) == expected_[row]);
  }
  bool borrows() const { return !lent_.empty(); }

 private:
  int64_t first_start(int64_t start) { return first_ < 0 ? first_ = start : first_; }

  Guarded out_;
  int64_t first_ = -1;
  std::vector<View> expected_;
  std::vector<Span> found_;
  std::vector<Block> lent_;
};

// Keeps one borrowed batch while others go through every slot. Returns how many others borrowed.
int outlive_the_cache(Shelf& shelf, Draws draws, int64_t first_file) {
  const Batch kept(shelf, draws, first_file, 60, 20, true);
  int borrowers = 0;
  for (int64_t file = 1; file < 200; ++file) {
    borrowers += Batch(shelf, draws, (first_file + file) % 200, 60, 20, file % 4).borrows();
    kept.check();
  }
  return kept.borrows() ? borrowers : 0;
}

// However many batches are kept, they hold no more blocks than the cache has.
void check_lending_is_bounded() {
  Shelf shelf;
  std::list<Batch> kept;
  int borrowers = 0;
  for (int64_t file = 0; file < 200; ++file) {
    borrowers += kept.emplace_back(shelf, shelf.draws, file, 60, 20, true).borrows();
  }
  CHECK(0 < borrowers && borrowers <= 128);
  for (const Batch& batch : kept) batch.check();
}

View problem_of(const File& file, BlockCache& cache, int64_t start, int64_t size) {
  const Guarded out(size);
  std::vector<Block> lent;
  try {
    read_payloads({file}, cache, {{0, start, size, out.data(), 0}}, 1, lent);
  } catch (const Fault& fault) {
    CHECK(fault.problem != View("errno") || fault.found == ENOENT);
    return fault.problem;
  }
  return "";
}

void check_sorting(Draws& draws) {
  for (int round = 0; round < 40; ++round) {
    std::vector<Range> ranges(draws.below(1500));
    const int64_t files = int64_t{1} << draws.below(21), low = draws.below(30);
    for (size_t row = 0; row < ranges.size(); ++row) {
      const int64_t start = int64_t(draws.below(1 << 30)) << low | 1;
      ranges[row] = {int64_t(draws.below(files)), start, 0, nullptr, int64_t(row)};
    }
    std::vector<Range> sorted = ranges;
    sort_by_place(sorted);
    std::vector<bool> seen(ranges.size());
    for (size_t at = 0; at < sorted.size(); ++at) {
      const Range &own = sorted[at], &before = sorted[at ? at - 1 : 0];
      CHECK(std::pair(before.file, before.start) <= std::pair(own.file, own.start));
      CHECK(!seen[own.row] && ranges[own.row].start == own.start);
      seen[own.row] = true;
    }
  }
}

void check_faults(Shelf& shelf) {
  const Written& written = shelf.written[0];
  const int64_t size = written.offsets[1];
  BlockCache cache;
  const Guarded out(3);
  read_ranges(
      {written.file}, cache,
      {{0, 0, 1, out.data(), 0}, {0, 50, 1, out.data() + 1, 1}, {0, 99, 1, out.data() + 2, 2}});

  CHECK(problem_of(written.file, cache, 0, size) == "");
  CHECK(problem_of(written.file, cache, 1, size) == "header");
  CHECK(problem_of(written.file, cache, 0, size + 1) == "length");
  CHECK(problem_of(written.file, cache, written.file.size - 5, 20) == "short");
  // A damaged HDF5 file can give any address. None may be taken for the block that is cached.
  for (const int64_t start : {int64_t{1} << 50, INT64_MAX - 5}) {
    CHECK(problem_of(written.file, cache, start, size) == "short");
  }
  CHECK(problem_of({"/no/such/file", -1, size, 0}, cache, 0, size) == "errno");
  File older = written.file;
  --older.modified_ns;
  CHECK(problem_of(older, cache, 0, 9000) == "changed");
}

}  // namespace

void check_reading() {
  Shelf shelf;
  CHECK(outlive_the_cache(shelf, shelf.draws, 0) > 128);
  // More neighbours than one call takes.
  for (const int64_t file : {0, 1}) Batch(shelf, shelf.draws, file, 1500, 1, file);

  std::thread other([&] { outlive_the_cache(shelf, Draws(), 0); });
  outlive_the_cache(shelf, shelf.draws, 3);
  other.join();
  check_faults(shelf);
  check_sorting(shelf.draws);
  check_lending_is_bounded();
}

}  // namespace tfbridge
