// The usual calls of the ops, from the dispatcher's arguments to the results, with no Python.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

namespace lowp {

// A function of the op's positional arguments. It returns the results, or None for a call that it
// leaves to the Python kernel. `plan` checks the arguments, once for each signature, and returns a
// function for each result that allocates it. So the errors are those of every other backend.
pybind11::object native_op(const std::string& name, pybind11::object plan, size_t most_plans);

}  // namespace lowp
