// Looking up the functions of a driver that is opened at run time.
#pragma once

#include <dlfcn.h>

#include "core/status.h"

// Expands `name` first, since a driver's header may rename a function to its current version.
#define SENNIT_SYMBOL(name) SENNIT_QUOTE(name)
#define SENNIT_QUOTE(name) #name

namespace sennit::device {

struct Symbols {
  void* library;
  const char* title;  // for messages: "the CUDA driver"

  template <class Function>
  void resolve(const char* symbol, Function& function) const {
    function = reinterpret_cast<Function>(dlsym(library, symbol));
    if (function == nullptr) fail(SENNIT_UNSUPPORTED, "{} lacks {}", title, symbol);
  }
};

}  // namespace sennit::device
