// Puts pieces of sequences into rows of one length.
#pragma once

#include <vector>

#include "base.h"

namespace tfbridge {

// `length` items that go from item `from` of the values to item `to` of the rows.
struct Piece {
  size_t from, to, length;
};

// Pieces rise and do not overlap. `pad` is one item, and fills all that they leave of `items`.
void place_pieces(const std::vector<Piece>& pieces, const uint8_t* values, Span pad, uint8_t* rows,
                  size_t items);

// Numbers the pieces of each row from 1, and the items of each piece from 0. Gaps get 0 for both.
void number_pieces(const std::vector<Piece>& pieces, size_t row_length, int64_t* segments,
                   int64_t* positions, size_t items);

// Puts each length in turn into the fullest row that has room for it. Gives each one's row, as
// the place of the length that began that row.
std::vector<int64_t> best_fit(const std::vector<int64_t>& lengths, int64_t capacity);

}  // namespace tfbridge
