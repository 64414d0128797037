# libFuzzer targets for the readers of other people's files. They link the sanitized library's own objects.
set(pack ${PROJECT_SOURCE_DIR}/src/pack)
file(GLOB readers ${pack}/*.cpp ${pack}/object/*.cpp ${pack}/table/*.cpp ${pack}/runtime/manifest.cpp)
list(FILTER readers EXCLUDE REGEX "/sha256\\.cpp$")
set_source_files_properties(${readers} TARGET_DIRECTORY sennit_internal
  PROPERTIES COMPILE_OPTIONS -fsanitize-coverage=inline-8bit-counters,pc-table,trace-cmp,indirect-calls)

foreach(reader IN ITEMS code_object manifest table)
  add_executable(${reader}_fuzz ${reader}_fuzz.cpp)
  target_include_directories(${reader}_fuzz PRIVATE ../cpp/pack)
  target_compile_options(${reader}_fuzz PRIVATE -fsanitize=fuzzer)
  target_link_options(${reader}_fuzz PRIVATE -fsanitize=fuzzer)
  target_link_libraries(${reader}_fuzz PRIVATE sennit_internal)
endforeach()
