# Builds three apps: `run` calls any program, `donate` shows a donated input, and `conversations`
# a cache that the app owns.
# With the Python environment that has ExecuTorch 1.6 active, in this folder:
#
#   python export.py average.pte
#   cmake -S . -B build
#   cmake --build build
#   build/run average.pte
#   build/donate average.pte
#
# Pass -DPython3_EXECUTABLE=... to use another environment's wheel.
cmake_minimum_required(VERSION 3.19)
project(examples LANGUAGES CXX)

find_package(Python3 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python3_EXECUTABLE}" -c
          "import importlib.metadata as m; print(m.distribution('executorch').locate_file('executorch'))"
  OUTPUT_VARIABLE wheel
  OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND_ERROR_IS_FATAL ANY)
find_package(executorch 1.6 REQUIRED CONFIG HINTS "${wheel}/share/cmake")

# The list has every backend in the wheel, and CUDA's needs NVIDIA's libraries.
list(FILTER EXECUTORCH_LIBRARIES EXCLUDE REGEX "(backend|extension)_(cuda|openvino|qnn)")

add_executable(run run.cpp)
add_executable(donate main.cpp)
add_executable(conversations conversations.cpp)

# The wheel defines targets such as executorch::runtime only from CMake 3.28.
# These variables work with older ones too.
foreach(app run donate conversations)
  target_include_directories(${app} SYSTEM PRIVATE ${EXECUTORCH_INCLUDE_DIRS})
  target_compile_definitions(${app} PRIVATE ${EXECUTORCH_COMPILE_DEFINITIONS})
  target_compile_features(${app} PRIVATE cxx_std_${EXECUTORCH_CXX_STANDARD})
  # The first is the runtime with XNNPACK and the portable and optimized kernels.
  target_link_libraries(${app} PRIVATE ${EXECUTORCH_LIBRARIES} ${EXECUTORCH_QUANTIZED_KERNELS_LIBRARY})
endforeach()
