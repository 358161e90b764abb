set(host_sources host/binding.cpp host/runtime.cpp host/tiling.cpp)

if(LOWP_BUILD_ASCEND)
  # SHARED, since to the vendor's toolchain a MODULE is a bare device binary.
  add_library(_ascend SHARED launch.asc host/module.cpp ${host_sources})
  pybind11_extension(_ascend)
  set_target_properties(_ascend PROPERTIES LINKER_LANGUAGE ASC)
  target_include_directories(_ascend PRIVATE ..)
  target_include_directories(_ascend SYSTEM PRIVATE "$ENV{ASCEND_HOME_PATH}/include")
  target_link_directories(_ascend PRIVATE "$ENV{ASCEND_HOME_PATH}/lib64")
  target_link_libraries(_ascend PRIVATE pybind11::module ascendcl)
  target_compile_options(_ascend PRIVATE $<$<COMPILE_LANGUAGE:ASC>:-DASCENDC_DUMP=0>)

  # bisheng must use the same C++ library as the compiler of the host files.
  execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-libgcc-file-name OUTPUT_VARIABLE libgcc)
  if(libgcc MATCHES "^(.+)/lib(64)?/gcc/")
    set(toolchain "--gcc-toolchain=${CMAKE_MATCH_1}")
    target_compile_options(_ascend PRIVATE $<$<COMPILE_LANGUAGE:ASC>:${toolchain}>)
    target_link_options(_ascend PRIVATE ${toolchain})
  endif()
endif()

if(LOWP_BUILD_ASCEND_MODEL)
  # The model runs launch.asc too. Only the launch syntax is not C++, so that becomes a call.
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS launch.asc)
  file(READ launch.asc source)
  string(REGEX REPLACE "([a-z0-9_]+<[^<>]*>)<<<([^>]*)>>>" "lowp::model::launch(\\1, \\2)"
    source "${source}")
  file(GENERATE OUTPUT launch.cpp CONTENT "${source}")

  pybind11_add_module(_ascend_model NO_EXTRAS
    "${CMAKE_CURRENT_BINARY_DIR}/launch.cpp"
    ${host_sources}
    host_model/cube.cpp
    host_model/formats.cpp
    host_model/machine.cpp
    host_model/memory.cpp
    host_model/module.cpp)
  target_include_directories(_ascend_model PRIVATE .. host_model/include)
  # The hardware rounds after each instruction.
  target_compile_options(_ascend_model PRIVATE -ffp-contract=off)
endif()
