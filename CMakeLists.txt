cmake_minimum_required(VERSION 3.18...3.30)
project(tfbridge LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS tfbridge/native/*.cpp)
nanobind_add_module(_kernels NOMINSIZE ${sources})
# A fused multiply-add rounds once where TensorFlow rounds twice.
# Without traps, which changes no value, clamping loops can use vectors.
target_compile_options(_kernels PRIVATE
  $<$<NOT:$<CONFIG:Debug>>:-O3> -ffp-contract=off -fno-trapping-math -Wall -Wextra -Wno-psabi)
target_link_libraries(_kernels PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _kernels LIBRARY DESTINATION tfbridge/native)
