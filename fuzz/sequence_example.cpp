#include "agree.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tfbridge::examples_agree(tfbridge::view({data, size}), true);
  return 0;
}
