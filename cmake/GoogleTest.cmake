# Provides the GTest:: targets from the system or from a pinned download. Offline with neither, it
# defines none, and the C++ tests are left out.
file(REMOVE ${PROJECT_BINARY_DIR}/no-googletest)
find_package(GTest 1.12 CONFIG QUIET)
if(GTest_FOUND)
  return()
endif()

set(archive ${PROJECT_BINARY_DIR}/googletest-1.15.2.tar.gz)
if(NOT EXISTS ${archive} AND NOT FETCHCONTENT_SOURCE_DIR_GOOGLETEST)
  # FetchContent's own download cannot fail gently.
  file(DOWNLOAD https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz ${archive}.part
    TLS_VERIFY ON INACTIVITY_TIMEOUT 10 TIMEOUT 60 STATUS status)
  if(NOT status MATCHES "^0;")
    message(WARNING "Leaving out the C++ tests: GoogleTest is not installed and cannot be downloaded.")
    file(TOUCH ${PROJECT_BINARY_DIR}/no-googletest)  # tells tools/test-cpp why there are none
    return()
  endif()
  file(RENAME ${archive}.part ${archive})
endif()

include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(googletest URL ${archive} SYSTEM
  URL_HASH SHA256=7b42b4d6ed48810c5362c265a17faebe90dc2373c885e5216439d37927f02926)
FetchContent_MakeAvailable(googletest)
