// An op's outputs from nothing but its arguments' types and sizes, which may be a compiler's symbols.
#pragma once

#include "declaration/signature.h"
#include "python/object.h"

namespace sennit::binding::python {

// `arguments` is a dict by name, which may leave out what the shapes do not depend on. `types` is a tuple of
// torch's float32, bfloat16 and e8m0, the device's e4m3, and int32. Returns a dict from each output's name to
// its sizes, its strides unless it is dense, and its type.
Ref describe_outputs(const Declaration& op, PyObject* arguments, PyObject* types);

}  // namespace sennit::binding::python
