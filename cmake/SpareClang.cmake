# AMD kernels need Clang 22 and its lld. For machines that have neither, PyPI's `ziglang` carries both inside one
# program, and two scripts give them their usual command lines. SENNIT_SPARE_CLANG need not exist.
block(PROPAGATE SENNIT_SPARE_CLANG)
  set(folder ${PROJECT_BINARY_DIR}/ziglang)
  set(SENNIT_SPARE_CLANG ${folder}/clang++)
  sennit_package_folders(zig ziglang)
  if(zig)
    foreach(program IN ITEMS clang++ lld)
      configure_file(${CMAKE_CURRENT_LIST_DIR}/zig/${program}.in ${folder}/${program} @ONLY
        FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
    endforeach()
  else()
    file(REMOVE_RECURSE ${folder})
  endif()
endblock()
