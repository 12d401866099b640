# Defines shoal::shoal, and shoal::gloo if the component `gloo` is installed.

get_filename_component(_shoal_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_shoal_prefix "${_shoal_prefix}/../../.." ABSOLUTE)

if(NOT TARGET shoal::shoal)
  add_library(shoal::shoal SHARED IMPORTED)
  set_target_properties(shoal::shoal PROPERTIES
    IMPORTED_LOCATION "${_shoal_prefix}/lib/libshoal.so.0"
    IMPORTED_SONAME libshoal.so.0
    INTERFACE_INCLUDE_DIRECTORIES "${_shoal_prefix}/include"
    INTERFACE_COMPILE_FEATURES cxx_std_20)
endif()

if(EXISTS "${_shoal_prefix}/lib/libshoal_gloo.so.0")
  set(shoal_gloo_FOUND TRUE)
  if(NOT TARGET shoal::gloo)
    add_library(shoal::gloo SHARED IMPORTED)
    set_target_properties(shoal::gloo PROPERTIES
      IMPORTED_LOCATION "${_shoal_prefix}/lib/libshoal_gloo.so.0"
      IMPORTED_SONAME libshoal_gloo.so.0
      INTERFACE_LINK_LIBRARIES shoal::shoal)
  endif()
endif()

foreach(_shoal_component IN LISTS shoal_FIND_COMPONENTS)
  if(shoal_FIND_REQUIRED_${_shoal_component} AND NOT shoal_${_shoal_component}_FOUND)
    set(shoal_FOUND FALSE)
    set(shoal_NOT_FOUND_MESSAGE "The component ${_shoal_component} is not installed.")
  endif()
endforeach()
unset(_shoal_component)
unset(_shoal_prefix)
