// Which arm of a branch lies first in a kernel's code.
//
// A launch on an H100 prefetches only the first 64 KiB of it. In a model the rest comes from DRAM, at 0.7 µs
// more for each 2 KiB that is run. So in a longer kernel, what every call waits for must come first.
#pragma once

// `if (!test)`, for a statement that returns and should lie before those that follow it. `test` is a <, > or
// ==.
//
// nvcc ignores [[likely]]. Up to Hopper it puts the false arm of such a test first, and from Blackwell on it
// keeps the source's order. This suits both. tests/pack/test_nvidia_code.py checks what comes of it.
#define SENNIT_FIRST_UNLESS(test) \
  if (test) {                     \
  } else
