# Finds the library in a folder from scripts/package.
cmake_minimum_required(VERSION 3.19)
project(client C)

find_package(Tutti 0.1 REQUIRED)
add_executable(calls calls.c)
target_compile_options(calls PRIVATE -std=c11 -Wall -Wextra -Werror -pedantic)
target_link_libraries(calls Tutti::tutti)
