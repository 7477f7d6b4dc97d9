// The header for other packages' kernels. docs/writing-extensions.md lists what is public in it.
#pragma once

#ifndef KL_ISA
#define KL_ISA any
#endif

#include "../floats.h"
#include "../threading.h"

namespace kl {

using namespace KL_ISA;

// Calls `body(begin, end)` for ranges that cover `count` items of `length` elements each, on
// torch's threads if there is enough work.
template <class Body>
Error parallel_ranges(const Runtime& runtime, int64_t count, Body body, int64_t length = 1) {
  const int64_t run = ceil_div(16384, greater<int64_t>(length, 1));
  return parallel_tasks(runtime, ceil_div(count, run), 8.0 * count * length, 0,
                        [&](int64_t task, char*) {
                          body(task * run, lesser(count, (task + 1) * run));
                        });
}

}  // namespace kl
