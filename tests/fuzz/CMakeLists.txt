# libFuzzer targets for the readers of other people's files. They link the sanitized library's own objects.
set(readers code_object csv cubin elf_file files hsaco manifest shape table table_reader targets text)
list(TRANSFORM readers REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/pack/\\0.cpp")
set_source_files_properties(${readers} TARGET_DIRECTORY sennit_internal
  PROPERTIES COMPILE_OPTIONS -fsanitize-coverage=inline-8bit-counters,pc-table,trace-cmp,indirect-calls)

foreach(reader IN ITEMS code_object manifest table)
  add_executable(${reader}_fuzz ${reader}_fuzz.cpp)
  target_include_directories(${reader}_fuzz PRIVATE ../cpp/pack)
  target_compile_options(${reader}_fuzz PRIVATE -fsanitize=fuzzer)
  target_link_options(${reader}_fuzz PRIVATE -fsanitize=fuzzer)
  target_link_libraries(${reader}_fuzz PRIVATE sennit_internal)
endforeach()
