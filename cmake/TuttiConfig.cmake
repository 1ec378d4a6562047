# For find_package(Tutti), in a folder from scripts/package. It gives the target Tutti::tutti.
get_filename_component(_tutti_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

if(NOT TARGET Tutti::tutti)
  add_library(Tutti::tutti SHARED IMPORTED)
  set_target_properties(Tutti::tutti PROPERTIES
    IMPORTED_LOCATION "${_tutti_prefix}/lib/libtutti.so.0"
    IMPORTED_SONAME libtutti.so.0
    INTERFACE_INCLUDE_DIRECTORIES "${_tutti_prefix}/include")
endif()
unset(_tutti_prefix)
