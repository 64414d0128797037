# Finds the header-only dependencies and a CUDA compiler. Most come as Python packages, which is how
# `pip install` supplies them, and otherwise from the system.
find_package(Threads REQUIRED)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

# The folders of a Python package, which is not imported. Empty if it is not installed.
function(sennit_package_folders result package)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; s = u.find_spec('${package}'); \
print(*(s and s.submodule_search_locations or []), sep=';', end='')"
    OUTPUT_VARIABLE folders COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${folders}" PARENT_SCOPE)
endfunction()

sennit_package_folders(SENNIT_TORCH_ROOT torch)
sennit_package_folders(tvm_ffi tvm_ffi)
sennit_package_folders(nlohmann_json nlohmann_json)
sennit_package_folders(nvidia nvidia)

# Headers are linked into one folder, so that nothing else that lies beside them can be included.
set(SENNIT_BORROWED_INCLUDE ${PROJECT_BINARY_DIR}/borrowed)
file(MAKE_DIRECTORY ${SENNIT_BORROWED_INCLUDE})

function(sennit_borrow_headers folder header remedy)
  find_path(found ${folder}/${header} HINTS ${ARGN} PATH_SUFFIXES include NO_CACHE)
  if(NOT found)
    message(FATAL_ERROR "Sennit needs <${folder}/${header}>. ${remedy}")
  endif()
  file(CREATE_LINK ${found}/${folder} ${SENNIT_BORROWED_INCLUDE}/${folder} SYMBOLIC)
endfunction()

sennit_borrow_headers(fmt format.h "Install PyTorch, which carries it, or libfmt-dev." ${SENNIT_TORCH_ROOT})
sennit_borrow_headers(nlohmann json.hpp "Run `pip install nlohmann-json`." ${nlohmann_json})

function(sennit_has_fp8_types result header)
  file(STRINGS ${header} lines REGEX kDLFloat8_e8m0fnu)
  if(NOT lines)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

find_file(dlpack_header NAMES dlpack/dlpack.h ATen/dlpack.h HINTS ${tvm_ffi} ${SENNIT_TORCH_ROOT}
  PATH_SUFFIXES include VALIDATOR sennit_has_fp8_types NO_CACHE)
if(NOT dlpack_header)
  message(FATAL_ERROR "Sennit needs DLPack 1.1 or later. Install PyTorch or apache-tvm-ffi, which carry it.")
endif()
# PyTorch wraps its copy in a guard that would keep Sennit's headers out of stable-ABI extensions.
file(READ ${dlpack_header} dlpack)
string(REGEX REPLACE "^#if !defined.TORCH_STABLE_ONLY[^\n]*\n(.*)#else\n#error.*$" "\\1" dlpack "${dlpack}")
file(CONFIGURE OUTPUT ${SENNIT_BORROWED_INCLUDE}/dlpack/dlpack.h CONTENT "@dlpack@" @ONLY)

function(sennit_is_recent_nvcc result nvcc)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9.]+)" OR CMAKE_MATCH_1 VERSION_LESS 12.8)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# A toolkit that the machine has comes first, since its cubins are likeliest to suit the driver.
list(TRANSFORM nvidia APPEND /cu13)
find_program(SENNIT_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda ${nvidia}
  PATH_SUFFIXES bin VALIDATOR sennit_is_recent_nvcc NO_CACHE)
if(NOT SENNIT_NVCC)
  message(FATAL_ERROR "Sennit needs nvcc 12.8 or later. Set CUDA_HOME, or run "
    "`pip install 'cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]>=13,<14'`.")
endif()
file(REAL_PATH ${SENNIT_NVCC} nvcc)
cmake_path(GET nvcc PARENT_PATH cuda_bin)
file(GLOB cuda_platforms ${cuda_bin}/../targets/*)  # conda's toolkit has its headers only there
find_path(cuda_include cuda.h HINTS ${cuda_bin}/../include ${cuda_platforms} ENV CUDA_HOME
  PATH_SUFFIXES include NO_CACHE REQUIRED)
message(STATUS "Found nvcc: ${SENNIT_NVCC}")

add_library(sennit_fmt STATIC ${CMAKE_CURRENT_LIST_DIR}/fmt.cpp)
target_include_directories(sennit_fmt SYSTEM PUBLIC ${SENNIT_BORROWED_INCLUDE})
target_compile_features(sennit_fmt PUBLIC cxx_std_20)

add_library(sennit_dependencies INTERFACE)
target_include_directories(sennit_dependencies SYSTEM INTERFACE ${SENNIT_BORROWED_INCLUDE} ${cuda_include})
target_link_libraries(sennit_dependencies INTERFACE sennit_fmt Threads::Threads ${CMAKE_DL_LIBS})
