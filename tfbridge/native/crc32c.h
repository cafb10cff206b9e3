#pragma once

#include "base.h"

namespace tfbridge {

uint32_t crc32c(Span bytes);
bool has_hardware_crc();

}  // namespace tfbridge
