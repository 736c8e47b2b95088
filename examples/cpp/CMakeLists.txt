cmake_minimum_required(VERSION 3.22)
project(meshmul_examples LANGUAGES CXX)

find_package(meshmul REQUIRED)
foreach(example products inference training)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE meshmul::meshmul)
endforeach()
