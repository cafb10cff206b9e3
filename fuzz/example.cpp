#include "agree.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tfbridge::examples_agree(tfbridge::view({data, size}), false);
  // Few mutations leave a long packed run inside a valid record, so the bytes are one as well.
  tfbridge::varints_agree(tfbridge::view({data, size}));
  return 0;
}
