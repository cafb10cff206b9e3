// Finds where each step of an episode lies in its record, so that it can be read alone.
#pragma once

#include <vector>

#include "feature.h"

namespace tfbridge {

// What one step is, with the `size` of a `Cut`.
enum class Unit {
  kFeature,  // the whole feature, which has no steps
  kListed,   // one Feature of a feature list
  kStrings,  // so many values of a bytes list
  kFloats,   // so many bytes of a packed float list
  kVarints,  // so many values of a packed integer list
  kBytes,    // so many bytes of the only value of a bytes list
};

struct Cut {
  Span key;
  Unit unit;
  size_t size;
};

// Adds a span for each step. False if the record is malformed, or stores the key in another way.
bool find_steps(Span record, const Cut& cut, std::vector<Span>& steps);

}  // namespace tfbridge
