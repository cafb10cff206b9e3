// Parses a batch of Examples or SequenceExamples into columns.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "feature.h"
#include "ids.h"

namespace tfbridge {

struct Column {
  std::string key;
  Kind kind;
  bool sequence;  // a feature list: one cell for each step, not one for each record
  bool variable;  // a cell holds any multiple of `count` values, not exactly `count`
  int64_t count;
  std::optional<std::string> fallback;  // an encoded Feature, for a cell that is missing
  std::optional<Ids> ids = {};          // if its strings are given as int64

  bool is_numeric() const { return kind != Kind::kBytes || ids; }
  size_t value_size() const { return ids ? 8 : item_size(kind); }
  // The size of these is known beforehand, so they are decoded on the first visit.
  bool direct() const { return is_numeric() && !sequence && !variable; }
  bool is_scalar() const { return direct() && count == 1; }
};

// A column that is not direct: its cells, checked and counted but still encoded.
struct Cells {
  std::vector<List> lists;
  std::vector<int64_t> value_offsets{0};  // by cell
  std::vector<int64_t> cell_offsets{0};   // by record

  void decode(const Column& column, int64_t number, uint8_t* out) const;
  std::vector<Span> strings() const;
};

// Where some records of a larger batch go.
struct Placement {
  const int64_t* rows = nullptr;  // each one's, in the outputs
  size_t batch = 0;               // how many rows those have
  // Unless 0, the scalar columns lie side by side in rows of this size, in the records' own order.
  size_t scalar_stride = 0;
};

class Routine;

class Parser {
 public:
  // A `closed` parser refuses a record with any other key.
  Parser(std::vector<Column> columns, bool closed);

  const std::vector<Column>& columns() const { return columns_; }

  // Fills `outputs[c]` for each direct column and returns the cells of the rest. Throws Fault.
  std::vector<Cells> parse(const std::vector<Span>& records, const std::vector<uint8_t*>& outputs,
                           const Placement& placement = {}) const;

 private:
  // A key's first and last eight bytes, which with its length identify any key up to 16 bytes.
  struct Signature {
    uint64_t head = 0, tail = 0, size_and_sequence = ~uint64_t{0};

    bool operator==(const Signature& other) const {
      return !((head ^ other.head) | (tail ^ other.tail) |
               (size_and_sequence ^ other.size_and_sequence));
    }
  };
  struct Slot {
    Signature signature;
    int column = -1;
  };

  static constexpr size_t kRemembered = 256;

  static Signature sign(Span key, bool sequence);
  size_t home(const Signature& signature) const;
  int find(Span key, const Signature& wanted) const;
  void locate(Span record, int64_t row, Span* found, Slot* previous) const;
  // From a record in which every column was `found`.
  void learn(Span record, const std::vector<Span>& found, const std::vector<uint8_t*>& outputs,
             Routine& routine) const;

  std::vector<Column> columns_;
  std::vector<Slot> slots_;
  int slot_bits_ = 3;
  bool closed_, with_sequences_;
};

}  // namespace tfbridge
