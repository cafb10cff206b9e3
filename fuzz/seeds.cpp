// seeds TARGET FOLDER: writes the inputs that a native fuzzer starts from.
#include <fstream>

#include "samples.h"

int main(int count, char** arguments) {
  using namespace tfbridge;
  CHECK(count == 3);
  const std::string target = arguments[1], folder = arguments[2];
  Draws draws;
  for (int number = 0; number < 200; ++number) {
    std::ofstream file(folder + "/seed-" + std::to_string(number), std::ios::binary);
    file << (target == "framing" ? sample_file(draws) : sample_batch(draws, target != "example"));
    CHECK(file.flush());
  }
}
