#include <algorithm>
#include <cmath>

#include "bind.h"
#include "draws.h"
#include "random.h"

namespace tfbridge {
namespace {

uint64_t join(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

auto words(uint64_t a, uint64_t b, uint64_t start, size_t count) {
  WordStream stream(a, b, start);
  std::vector<uint32_t> drawn(count);
  for (uint32_t& word : drawn) word = stream.next();
  return to_array(std::move(drawn));
}

auto record_words(uint64_t seed, uint64_t stream, const Integers& epochs, const Integers& files,
                  const Integers& records, size_t each) {
  expect(epochs.size() == files.size() && files.size() == records.size(), "the lengths differ");
  std::vector<uint32_t> drawn;
  drawn.reserve(files.size() * each);
  for (size_t i = 0; each && i < files.size(); ++i) {
    const auto outer = philox(seed, stream, epochs(i));
    const auto inner = philox(join(outer[0], outer[1]), files(i), records(i));
    WordStream own(join(inner[0], inner[1]), join(inner[2] ^ outer[2], inner[3] ^ outer[3]));
    for (size_t k = 0; k < each; ++k) drawn.push_back(own.next());
  }
  return to_array(std::move(drawn));
}

auto permute(const Integers& positions, uint64_t size, uint64_t a, uint64_t b) {
  const Permutation permutation(size, a, b);
  std::vector<int64_t> moved(positions.size());
  GilRelease released(moved.size() > 512);
  for (size_t i = 0; i < moved.size(); ++i) {
    expect(static_cast<uint64_t>(positions(i)) < size, "a position is out of range");
    moved[i] = static_cast<int64_t>(permutation(positions(i)));
  }
  released.end();
  return to_array(std::move(moved));
}

void make_draws(Draws* self, uint64_t seed, uint64_t stream, const std::vector<double>& ends,
                uint64_t start, size_t most, const std::vector<int64_t>& limits) {
  expect(!ends.empty() && ends.size() == limits.size(), "the lengths differ");
  const bool rise = ends.front() >= 0 && std::is_sorted(ends.begin(), ends.end());
  expect(rise && std::isnormal(ends.back()), "the weights are invalid");
  WithoutGil released;
  new (self) Draws(seed, stream, ends, start, most, limits);
}

auto find_draws(const Draws& draws, const Integers& wanted) {
  std::vector<int64_t> positions(wanted.size()), inputs(wanted.size()), ranks(wanted.size());
  GilRelease released(positions.size() > 512);
  for (size_t i = 0; i < positions.size(); ++i) {
    expect(static_cast<size_t>(positions[i] = wanted(i)) < draws.size(), "there is no such draw");
  }
  draws.find(positions, inputs.data(), ranks.data());
  released.end();
  return std::pair(to_array(std::move(inputs)), to_array(std::move(ranks)));
}

}  // namespace

void bind_random(nb::module_& module) {
  module.def("philox_words", words);
  module.def("record_words", record_words);
  module.def("permute", permute);
  nb::class_<Draws>(module, "Draws")
      .def("__init__", make_draws)
      .def("__len__", &Draws::size)
      .def_prop_ro("counts", &Draws::counts)
      .def_prop_ro("short_input", &Draws::short_input)
      .def("find", find_draws);
  nb::class_<ShuffleBuffer>(module, "ShuffleBuffer")
      .def(nb::init<int64_t, uint64_t, uint64_t>())
      .def_prop_ro("weight", &ShuffleBuffer::weight)
      .def_prop_ro("slots", &ShuffleBuffer::slots)
      .def("push",
           [](ShuffleBuffer& buffer, const Integers& weights) {
             std::vector<int64_t> slots(weights.size());
             GilRelease released(slots.size() > 2048);
             for (size_t i = 0; i < slots.size(); ++i) slots[i] = buffer.push(weights(i));
             released.end();
             return to_array(std::move(slots));
           })
      .def("draw", [](ShuffleBuffer& buffer, size_t most, bool ended) {
        std::vector<int64_t> slots;
        GilRelease released(most > 2048);
        for (int64_t slot; slots.size() < most && (slot = buffer.draw(ended)) >= 0;) {
          slots.push_back(slot);
        }
        released.end();
        return to_array(std::move(slots));
      });
}

}  // namespace tfbridge
