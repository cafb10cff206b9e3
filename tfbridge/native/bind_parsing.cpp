#include <algorithm>
#include <utility>

#include "bind.h"
#include "crc32c.h"
#include "example.h"
#include "steps.h"
#include "tensor_proto.h"
#include "varint.h"
#include "writing.h"

namespace tfbridge {
namespace {

// A vocabulary's table is its number of words, their offsets, its slots, and its letters.
Vocabulary vocabulary_in(Span table) {
  expect(table.size >= 8 && load<uint64_t>(table.data) < uint64_t{1} << 31, "a table is invalid");
  const uint64_t words = load<uint64_t>(table.data), slots = words + words / 2 + 1;
  const uint64_t head = 8 * (words + 2 + slots);
  const auto* offsets = reinterpret_cast<const int64_t*>(table.data) + 1;
  expect(head <= table.size && static_cast<uint64_t>(offsets[words]) == table.size - head,
         "a table has another size");
  return {reinterpret_cast<const uint64_t*>(offsets + words + 1), offsets, table.data + head,
          slots};
}

auto vocabulary_table(const Spans& words) {
  const uint64_t count = words.items.size(), head = count + 2 + count + count / 2 + 1;
  GilRelease released(true);
  std::vector<uint8_t> table(8 * head + words.bytes());
  auto* numbers = reinterpret_cast<int64_t*>(table.data());
  numbers[0] = static_cast<int64_t>(count);
  for (size_t i = 0; i < count; ++i) {
    const Span word = words.items[i];
    if (word.size) std::memcpy(table.data() + 8 * head + numbers[i + 1], word.data, word.size);
    numbers[i + 2] = numbers[i + 1] + static_cast<int64_t>(word.size);
  }
  const Vocabulary vocabulary = vocabulary_in({table.data(), table.size()});
  const int64_t repeated = index_words(vocabulary, count, const_cast<uint64_t*>(vocabulary.slots));
  released.end();
  return std::pair(to_array(std::move(table)), repeated);
}

struct SharedIds {
  Ids ids;
  std::shared_ptr<Buffer> table;

  SharedIds(uint64_t buckets, nb::handle object) : ids{buckets, {}} {
    if (object.is_none()) return;
    table = std::make_shared<Buffer>(object);
    ids.vocabulary = vocabulary_in(table->span());
  }
};

using ColumnSpec = std::tuple<nb::bytes, int, bool, bool, int64_t, std::optional<nb::bytes>,
                              std::optional<SharedIds>>;

std::string to_string(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// Spans may point into a column's fallback, so they share ownership of the parser.
struct SharedParser {
  std::shared_ptr<Parser> parser;

  SharedParser(const std::vector<ColumnSpec>& specs, bool closed) {
    std::vector<Column> columns;
    std::vector<std::shared_ptr<Buffer>> tables;
    for (const auto& [key, kind, sequence, variable, count, fallback, ids] : specs) {
      expect(kind >= 1 && kind <= 3 && count > 0 && count < int64_t{1} << 40,
             "a column is invalid");
      columns.push_back({to_string(key), static_cast<Kind>(kind), sequence, variable, count, {}});
      if (fallback) columns.back().fallback = to_string(*fallback);
      if (!ids) continue;
      expect(columns.back().kind == Kind::kBytes, "ids are made of strings");
      columns.back().ids = ids->ids;
      tables.push_back(ids->table);
    }
    // The deleter keeps the vocabularies.
    parser.reset(new Parser(std::move(columns), closed), [tables](Parser* old) { delete old; });
  }
};

struct Parsed {
  std::vector<Cells> cells;
  std::shared_ptr<Parser> parser;
  std::shared_ptr<void> records;

  Kind kind(size_t column) const { return parser->columns().at(column).kind; }

  void decode(size_t column, nb::handle object) const {
    const Buffer out(object, true);
    const Column& own = parser->columns().at(column);
    expect(own.is_numeric() && out.size() == cells[column].value_offsets.back() * own.value_size(),
           "the output has another size");
    WithoutGil released;
    cells[column].decode(own, static_cast<int64_t>(column), out.data());
  }

  Spans strings(size_t column) const {
    expect(kind(column) == Kind::kBytes, "the column holds numbers");
    using Owners = std::pair<std::shared_ptr<void>, std::shared_ptr<void>>;
    return {cells[column].strings(), std::make_shared<Owners>(parser, records)};
  }
};

// Where each direct column goes.
struct Outputs {
  Outputs(const Parser& parser, const nb::list& arrays, size_t rows) : held(arrays, rows, true) {
    auto next = held.columns.begin();
    for (const Column& column : parser.columns()) {
      starts.push_back(nullptr);
      if (!column.direct()) continue;
      expect(next != held.columns.end(), "an output is missing");
      expect(!rows || next->width == column.count * column.value_size(),
             "an output has another size");
      starts.back() = next++->data;
    }
  }

  DenseColumns held;
  std::vector<uint8_t*> starts;
};

Parsed parse(const SharedParser& shared, const Spans& records, const nb::list& arrays) {
  const Outputs outputs(*shared.parser, arrays, records.items.size());
  Parsed parsed{{}, shared.parser, records.owner};
  WithoutGil released;
  parsed.cells = shared.parser->parse(records.items, outputs.starts);
  return parsed;
}

// Records come in any order, and storing each of their scalars in its column would miss the cache
// every time. So those go side by side into `scratch`, and are dealt out at the end.
bool parse_feed(const SharedParser& shared, const Feed& feed, const nb::list& arrays,
                nb::handle scratch) {
  const Parser& parser = *shared.parser;
  const Outputs outputs(parser, arrays, feed.size);
  const Buffer staged(scratch, true);
  std::vector<Dense> scalars;
  std::vector<std::pair<size_t, size_t>> places;  // each one's column, and its place in a row
  size_t width = 0;
  for (const size_t size : {8, 4}) {  // so that each is aligned
    for (size_t c = 0; c < outputs.starts.size(); ++c) {
      if (!parser.columns()[c].is_scalar() || parser.columns()[c].value_size() != size) continue;
      scalars.push_back({outputs.starts[c], size});
      places.emplace_back(c, std::exchange(width, width + size));
    }
  }
  width += width % 8;
  expect(staged.size() == width * feed.size, "the scratch has another size");
  WithoutGil released;
  try {
    std::vector<Span> staged_rows(feed.size);
    std::vector<uint8_t*> starts = outputs.starts;
    uint8_t* next = staged.data();
    feed.run([&](const std::vector<Span>& records, const std::vector<int64_t>& rows) {
      for (const auto& [column, place] : places) starts[column] = next + place;
      parser.parse(records, starts, {rows.data(), feed.size, width});
      for (const int64_t row : rows) staged_rows[row] = {std::exchange(next, next + width), width};
    });
    read_rows(staged_rows, scalars);
  } catch (const Fault&) {
    return false;
  } catch (const std::bad_alloc&) {
    return false;
  }
  return true;
}

nb::object describe(const nb::bytes& record) {
  nb::list entries;
  const auto add_entry = [&](bool sequence, Span key, Span value) {
    nb::list cells;
    const auto add_cell = [&](Span feature) {
      List list;
      const int64_t count = open_feature(feature, list) ? count_values(list) : -1;
      cells.append(nb::make_tuple(static_cast<int>(list.kind), count));
      return count >= 0;
    };
    entries.append(nb::make_tuple(sequence, to_bytes(key), cells));
    return sequence ? each_item(value, add_cell) : add_cell(value);
  };
  if (!each_entry(Buffer(record).span(), true, add_entry)) return nb::none();
  return entries;
}

// None unless every tensor has this type and shape, and keeps its values as plain bytes.
std::optional<Spans> tensor_contents(const Spans& protos, uint64_t dtype,
                                     const std::vector<int64_t>& shape, uint64_t row_bytes) {
  const bool variable = !shape.empty() && shape[0] < 0;
  expect(row_bytes > 0, "rows must not be empty");
  Spans found{{}, protos.owner};
  WithoutGil released;
  TensorProto tensor;
  for (const Span& proto : protos.items) {
    if (!parse_tensor(proto, tensor) || tensor.dtype != dtype ||
        tensor.shape.size() != shape.size() ||
        !std::equal(shape.begin() + variable, shape.end(), tensor.shape.begin() + variable) ||
        tensor.content.size % row_bytes ||
        tensor.content.size / row_bytes != static_cast<uint64_t>(variable ? tensor.shape[0] : 1)) {
      return std::nullopt;
    }
    found.items.push_back(tensor.content);
  }
  return found;
}

nb::object tensor_header(const nb::bytes& proto) {
  TensorProto tensor;
  if (!parse_tensor(Buffer(proto).span(), tensor)) return nb::none();
  return nb::make_tuple(tensor.dtype, tensor.shape, to_bytes(tensor.content));
}

// Each occurrence of one field, as the bytes that it would add to a packed run.
nb::list field_runs(const nb::bytes& message, uint64_t field) {
  nb::list runs;
  for (Wire wire(Buffer(message).span()); !wire.done();) {
    uint64_t tag, number = 0;
    Span bytes;
    expect(wire.field(tag, number, bytes), "the message is malformed");
    if (tag >> 3 != field) continue;
    std::string varint;
    append_varint(number, varint);
    runs.append(tag & 7 ? to_bytes(bytes) : nb::bytes(varint.data(), varint.size()));
  }
  return runs;
}

auto steps_of(const Spans& records, const nb::bytes& key, int unit, size_t size) {
  expect(unit >= 0 && unit <= static_cast<int>(Unit::kBytes) && size, "a cut is invalid");
  const Buffer name(key);
  std::vector<int64_t> counts, found;
  GilRelease released(true);
  std::vector<Span> steps;
  for (const Span& record : records.items) {
    steps.clear();
    const bool cut = find_steps(record, {name.span(), static_cast<Unit>(unit), size}, steps);
    counts.push_back(cut ? static_cast<int64_t>(steps.size()) : -1);
    if (!cut) continue;
    for (const Span& step : steps) {
      found.insert(found.end(), {step.data - record.data, int64_t(step.size), crc32c(step)});
    }
  }
  released.end();
  return std::pair(to_array(std::move(counts)), to_array(std::move(found)));
}

using Offsets = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

auto frame_examples(const std::vector<std::tuple<nb::bytes, int, nb::object, Offsets>>& given,
                    size_t rows) {
  std::vector<Buffer> buffers;
  std::vector<WrittenColumn> columns;
  buffers.reserve(2 * given.size());
  for (const auto& [key, number, values, offsets] : given) {
    expect(number >= 0 && number <= 3 && offsets.size() == rows + 1, "a column is invalid");
    const Kind kind = static_cast<Kind>(number);
    WrittenColumn column{buffers.emplace_back(key).span(), kind, offsets.data(), nullptr, nullptr};
    size_t count;
    if (kind == Kind::kFloat || kind == Kind::kInt) {
      column.numbers = buffers.emplace_back(values).data();
      count = buffers.back().size() / item_size(kind);
    } else {
      const auto& strings = nb::cast<const Spans&>(values, false).items;
      column.strings = strings.data();
      count = strings.size();
    }
    expect(offsets(0) >= 0 && std::is_sorted(column.offsets, column.offsets + rows + 1) &&
               static_cast<size_t>(offsets(rows)) <= count,
           "an offset lies outside the values");
    columns.push_back(column);
  }
  std::string frames;
  std::vector<int64_t> bounds{0};
  GilRelease released(true);
  write_examples(columns, rows, frames, bounds);
  released.end();
  return std::pair(nb::bytes(frames.data(), frames.size()), to_array(std::move(bounds)));
}

}  // namespace

void bind_parsing(nb::module_& module) {
  nb::class_<SharedIds>(module, "Ids")
      .def(nb::init<uint64_t, nb::handle>(), "buckets"_a, "table"_a.none())
      .def("of", [](const SharedIds& self, const Spans& strings) {
        std::vector<int64_t> ids;
        for (const Span& text : strings.items) ids.push_back(self.ids.of(text));
        return to_array(std::move(ids));
      });
  module.def("vocabulary_table", vocabulary_table);
  module.def("frame_examples", frame_examples);
  nb::class_<Parsed>(module, "Parsed")
      .def("value_offsets",
           [](const Parsed& self, size_t c) { return to_array(self.cells.at(c).value_offsets); })
      .def("cell_offsets",
           [](const Parsed& self, size_t c) { return to_array(self.cells.at(c).cell_offsets); })
      .def("decode", &Parsed::decode)
      .def("strings", &Parsed::strings);
  nb::class_<SharedParser>(module, "Parser")
      .def(nb::init<const std::vector<ColumnSpec>&, bool>())
      .def("parse", parse)
      .def("parse_feed", parse_feed);
  module.def("describe_record", describe);
  module.def("find_steps", steps_of);
  module.def("tensor_contents", tensor_contents);
  module.def("tensor_header", tensor_header);
  module.def("field_runs", field_runs);
  module.def("encode_varints", [](const Integers& values) {
    std::string run;
    for (size_t i = 0; i < values.size(); ++i) append_varint(values(i), run);
    return nb::bytes(run.data(), run.size());
  });
  module.def("decode_varints", [](nb::handle object) {
    const Buffer run(object);
    std::vector<int64_t> values(std::max<int64_t>(count_varints(run.span()), 0));
    expect(decode_varints(run.span(), values.data(), values.size()), "a varint is malformed");
    return to_array(std::move(values));
  });
}

}  // namespace tfbridge
