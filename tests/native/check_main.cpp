// Checks the kernels against plain references, without Python, so that it runs under the sanitizers
// and under qemu. TFBRIDGE_PORTABLE chooses the kernels.
#include "check.h"
#include "crc32c.h"

namespace tfbridge {

void check_parsing();
void check_random();
void check_reading();
void check_resizing();
void check_transforming();

}  // namespace tfbridge

int main() {
  using namespace tfbridge;
  const char* const chosen = std::getenv("TFBRIDGE_PORTABLE");
  const View setting = chosen ? chosen : "";
  CHECK(setting != "1" || !(has_hardware_crc() || has_avx2()));
  CHECK(setting.empty() || !has_avx512());
  check_parsing();
  check_random();
  check_reading();
  check_resizing();
  check_transforming();
  std::printf("passed with hardware CRC %s, AVX2 %s, AVX-512 %s\n",
              has_hardware_crc() ? "on" : "off", has_avx2() ? "on" : "off",
              has_avx512() ? "on" : "off");
}
