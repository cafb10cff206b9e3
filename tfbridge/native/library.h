// Finds functions in a shared library that a Python package has brought along.
#pragma once

#include <dlfcn.h>

#include <cstring>
#include <stdexcept>
#include <string>

namespace tfbridge {

// The search covers what it links to, and no other copy of that in the process.
class Library {
 public:
  explicit Library(const char* path) : handle_(dlopen(path, RTLD_LAZY | RTLD_LOCAL)) {
    if (!handle_) throw std::runtime_error(dlerror());
  }

  template <class Function>
  void bind(Function*& function, const char* name) const {
    void* const address = dlsym(handle_, name);
    if (!address) throw std::runtime_error(std::string("it has no function ") + name);
    std::memcpy(&function, &address, sizeof function);
  }

 private:
  void* handle_;
};

}  // namespace tfbridge
