#include <deque>

#include "agree.h"
#include "cases.h"
#include "guarded.h"
#include "plain_example.h"
#include "varint.h"

namespace tfbridge {
namespace {

std::vector<plain::Values> parsed(const Parser& parser, const std::vector<Span>& records) {
  const std::vector<Column>& columns = parser.columns();
  std::deque<Guarded> direct;
  std::vector<uint8_t*> outputs;
  for (const Column& column : columns) {
    const size_t count = column.direct() ? records.size() * column.count : 0;
    outputs.push_back(direct.emplace_back(count * item_size(column.kind)).data());
  }
  const std::vector<Cells> cells = parser.parse(records, outputs);
  std::vector<plain::Values> values;
  for (size_t c = 0; c < columns.size(); ++c) {
    Bytes bytes(direct[c].bytes());
    if (columns[c].kind == Kind::kBytes) {
      for (const Span text : cells[c].strings()) bytes += plain::delimited(1, view(text));
    } else if (!columns[c].direct()) {
      const Guarded out(cells[c].value_offsets.back() * item_size(columns[c].kind));
      cells[c].decode(columns[c], c, out.data());
      bytes = out.bytes();
    }
    values.push_back({bytes, cells[c].value_offsets, cells[c].cell_offsets});
  }
  return values;
}

}  // namespace

void varints_agree(View run) {
  const std::optional<Bytes> expected = plain::varints(run);
  size_t ends = 0;
  for (const uint8_t byte : run) ends += byte < 128;
  const bool cut = !run.empty() && run.back() & 128;
  for (const Side side : {Side::kEnd, Side::kStart}) {
    const Guarded held(run, side);
    CHECK(count_varints(held.span()) == (cut ? -1 : static_cast<int64_t>(ends)));
    // A fixed shape passes the count that was declared, which may be wrong either way.
    for (const size_t count : {ends, ends + 1, ends - (ends > 0), ends / 2}) {
      const Guarded out(8 * count, side);
      const bool accepted =
          decode_varints(held.span(), reinterpret_cast<int64_t*>(out.data()), count);
      CHECK(accepted == (expected && count == ends));
      CHECK(!accepted || out.bytes() == *expected);
    }
  }
}

bool examples_agree(View input, bool sequences) {
  if (input.size() < 3) return false;
  const uint8_t options = input[0];
  input.remove_prefix(1);
  const bool closed = is_closed(options);
  const std::vector<Column> columns = take_columns(input, column_count(options), sequences);

  std::deque<Guarded> held;
  std::vector<Span> records;
  std::vector<plain::Values> expected(columns.size());
  Bytes refused;  // a flag for each record
  for (size_t end = 0; end != View::npos; input.remove_prefix(end == View::npos ? 0 : end + 4)) {
    end = input.find(kSeparator);
    const View record = input.substr(0, end);
    records.push_back(held.emplace_back(record, options & 128 ? Side::kStart : Side::kEnd).span());
    refused += plain::append_record(columns, closed, record, expected) ? '0' : '1';
  }
  try {
    const std::vector<plain::Values> values = parsed(Parser(columns, closed), records);
    CHECK(refused.find('1') == Bytes::npos);
    for (size_t c = 0; c < columns.size(); ++c) {
      CHECK(values[c].bytes == expected[c].bytes);
      CHECK(columns[c].direct() || values[c].value_offsets == expected[c].value_offsets);
      CHECK(columns[c].direct() || values[c].cell_offsets == expected[c].cell_offsets);
    }
    return true;
  } catch (const Fault& fault) {
    CHECK(refused.at(fault.row) == '1');
    return false;
  }
}

}  // namespace tfbridge
