# CMake insists on this file. There is no compiler to try.
