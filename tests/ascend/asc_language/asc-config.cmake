# Stands in for CANN's CMake package: a language ASC whose compiler only notes how it was called.
list(APPEND CMAKE_MODULE_PATH "${CMAKE_CURRENT_LIST_DIR}")
