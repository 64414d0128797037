# Named as ROCm's library is, so that Sennit finds it in the same way.
add_library(sennit_hip_double SHARED kernels.cpp machine.cpp memory.cpp metadata.cpp streams.cpp)
set_target_properties(sennit_hip_double PROPERTIES OUTPUT_NAME amdhip64 SOVERSION 7 UNITY_BUILD ON
  CXX_VISIBILITY_PRESET default)
target_include_directories(sennit_hip_double PRIVATE ${PROJECT_SOURCE_DIR}/src INTERFACE ..)
target_compile_options(sennit_hip_double PRIVATE -O0)
# An RPATH comes before LD_LIBRARY_PATH, which may lead to the real one.
target_link_options(sennit_hip_double INTERFACE -Wl,--disable-new-dtags)
