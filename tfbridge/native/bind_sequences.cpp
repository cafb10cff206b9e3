#include "bind.h"
#include "sequences.h"

namespace tfbridge {
namespace {

// Checked to rise, and to lie within `given` items of values and `room` items of rows.
std::vector<Piece> pieces_of(const Integers& from, const Integers& to, const Integers& lengths,
                             size_t given, size_t room) {
  expect(from.size() == to.size() && to.size() == lengths.size(), "the lengths differ");
  std::vector<Piece> pieces(to.size());
  size_t done = 0;
  for (size_t i = 0; i < pieces.size(); ++i) {
    const Piece piece = pieces[i] = {static_cast<size_t>(from(i)), static_cast<size_t>(to(i)),
                                     static_cast<size_t>(lengths(i))};
    expect(piece.from <= given && piece.length <= given - piece.from && done <= piece.to &&
               piece.to <= room && piece.length <= room - piece.to,
           "a piece is out of place");
    done = piece.to + piece.length;
  }
  return pieces;
}

void place(nb::handle values_object, const Integers& from, const Integers& to,
           const Integers& lengths, nb::handle pad_object, nb::handle rows_object) {
  const Buffer values(values_object), pad(pad_object), rows(rows_object, true);
  expect(pad.size() && rows.size() % pad.size() == 0, "the output has another size");
  const size_t items = rows.size() / pad.size();
  const auto pieces = pieces_of(from, to, lengths, values.size() / pad.size(), items);
  GilRelease released(rows.size() > 1 << 16);
  place_pieces(pieces, values.data(), pad.span(), rows.data(), items);
}

using Rows = nb::ndarray<int64_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void number(const Integers& to, const Integers& lengths, const Rows& segments,
            const Rows& positions) {
  const size_t items = segments.size();
  expect(positions.size() == items, "the lengths differ");
  const auto pieces = pieces_of(to, to, lengths, items, items);
  GilRelease released(items > 1 << 13);
  number_pieces(pieces, segments.shape(1), segments.data(), positions.data(), items);
}

auto fit(const Integers& given, int64_t capacity) {
  std::vector<int64_t> lengths(given.size());
  for (size_t i = 0; i < lengths.size(); ++i) {
    expect(0 < given(i) && given(i) <= capacity, "a length does not fit a row");
    lengths[i] = given(i);
  }
  GilRelease released(lengths.size() > 512);
  std::vector<int64_t> rows = best_fit(lengths, capacity);
  released.end();
  return to_array(std::move(rows));
}

}  // namespace

void bind_sequences(nb::module_& module) {
  module.def("place_pieces", place);
  module.def("number_pieces", number, "to"_a, "lengths"_a, "segments"_a.noconvert(),
             "positions"_a.noconvert());
  module.def("best_fit", fit);
}

}  // namespace tfbridge
