# Uses libtorch's stable ABI and links to no Python, so one binary serves every later version of both.
find_library(torch_cpu torch_cpu PATHS ${SENNIT_TORCH_ROOT}/lib NO_DEFAULT_PATH NO_CACHE)
if(NOT torch_cpu)
  message(FATAL_ERROR "SENNIT_TORCH needs PyTorch 2.11 or later in ${Python_EXECUTABLE}.")
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(sennit_torch SHARED ${sources})
target_include_directories(sennit_torch SYSTEM PRIVATE ${SENNIT_TORCH_ROOT}/include)
target_link_libraries(sennit_torch PUBLIC sennit PRIVATE sennit_fmt ${torch_cpu} ${CMAKE_DL_LIBS})
target_precompile_headers(sennit_torch PRIVATE runtime.h)
set_source_files_properties(runtime.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)  # so that clang-tidy reads it once
target_link_options(sennit_torch PRIVATE -Wl,--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
# libtorch needs no path: PyTorch has loaded it by the time this library is opened.
set_target_properties(sennit_torch PROPERTIES INSTALL_RPATH $ORIGIN EXPORT_NAME torch)
install(TARGETS sennit_torch EXPORT Sennit LIBRARY DESTINATION lib)
