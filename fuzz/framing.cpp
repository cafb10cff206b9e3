#include "agree.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tfbridge::framing_agrees(tfbridge::view({data, size}));
  return 0;
}
