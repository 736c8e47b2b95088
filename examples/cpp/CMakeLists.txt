cmake_minimum_required(VERSION 3.22)
project(meshmul_example LANGUAGES CXX)

find_package(meshmul REQUIRED)
add_executable(products products.cpp)
target_link_libraries(products PRIVATE meshmul::meshmul)
