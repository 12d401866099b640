# A project that knows Shoal only as `make install` leaves it.

cmake_minimum_required(VERSION 3.16)
project(outside CXX)

find_package(shoal 0.1 REQUIRED COMPONENTS gloo)

add_executable(api_test api_test.cc)
target_compile_options(api_test PRIVATE -Wall -Wextra -Wpedantic -Werror -fvisibility=hidden)
target_link_libraries(api_test PRIVATE shoal::shoal shoal::gloo)
