# Builds and installs share/sennit: the kernel pack, the tuned tables and the kernels' sources.
set(SENNIT_TARGETS native CACHE STRING "GPU targets: release, native, none, or a list such as sm_90a,gfx942")
if(NOT "$ENV{SENNIT_TARGETS}" STREQUAL "")
  set_property(CACHE SENNIT_TARGETS PROPERTY VALUE "$ENV{SENNIT_TARGETS}")
endif()

# The library remembers the headers it was compiled with, and passes over kernels built from others.
file(GLOB_RECURSE pack_headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/*.h)
set(header_hashes ${PROJECT_BINARY_DIR}/header_hashes.cpp)
add_custom_command(OUTPUT ${header_hashes}
  COMMAND ${CMAKE_COMMAND} -DSOURCES=${PROJECT_SOURCE_DIR}/src -DOUTPUT=${header_hashes}
          -P ${CMAKE_CURRENT_LIST_DIR}/HeaderHashes.cmake
  DEPENDS ${pack_headers} ${CMAKE_CURRENT_LIST_DIR}/HeaderHashes.cmake VERBATIM)
target_sources(sennit_internal PRIVATE ${header_hashes})

# The build tree has an install's layout, so the library finds its files in the same way in both.
set(share ${PROJECT_BINARY_DIR}/share/sennit)
file(MAKE_DIRECTORY ${share})
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/src ${share}/src SYMBOLIC)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/tables ${share}/tables SYMBOLIC)

add_executable(sennit_bootstrap tools/bootstrap.cpp)
target_link_libraries(sennit_bootstrap PRIVATE sennit_internal)

if(SENNIT_TESTS AND NOT SENNIT_SANITIZE)
  add_executable(sennit_pack_benchmark benchmarks/pack.cpp)
  target_link_libraries(sennit_pack_benchmark PRIVATE sennit_internal)
endif()

# The compilers that pip installed, for targets that the machine's own cannot build. A named nvcc has no spare.
function(sennit_packaged_program result package folder name)
  sennit_package_folders(folders ${package})
  find_program(found ${name} PATHS ${folders} PATH_SUFFIXES ${folder} NO_DEFAULT_PATH NO_CACHE)
  if(found)
    set(${result} "${found}" PARENT_SCOPE)
  endif()
endfunction()

sennit_packaged_program(pack_zig ziglang "" zig)
if(NOT DEFINED CACHE{SENNIT_NVCC})
  sennit_packaged_program(pack_spare_nvcc nvidia cu13/bin nvcc)
endif()

# It runs every time, and its own cache decides what there is to do. With no Ninja here it looks in PATH.
if(CMAKE_GENERATOR MATCHES Ninja)
  set(pack_ninja ${CMAKE_MAKE_PROGRAM})
else()
  set(pack_ninja ninja)
endif()
string(REPLACE ";" "," pack_targets "${SENNIT_TARGETS}")
add_custom_target(sennit_pack ALL
  COMMAND sennit_bootstrap "${pack_targets}" ${share} ${PROJECT_BINARY_DIR}/pack-cache
          ${pack_ninja} ${SENNIT_NVCC} "${pack_spare_nvcc}" "${pack_zig}"
  USES_TERMINAL VERBATIM)

# Objects are named after their contents, so an earlier install's would stay behind as extra files.
install(CODE [[file(REMOVE_RECURSE "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/share/sennit/pack")]])
install(DIRECTORY ${share}/pack DESTINATION share/sennit OPTIONAL)
install(DIRECTORY tables DESTINATION share/sennit FILES_MATCHING PATTERN *.csv)
install(DIRECTORY src DESTINATION share/sennit FILES_MATCHING REGEX "\\.(cu|cuh|h)$"
  REGEX "/src/(device|pack)$" EXCLUDE)
