# ettap's runner, built together with a checkout of ExecuTorch, whose folder must be named
# executorch. For Android 8 or later:
#
#   cmake -S . -B build -DEXECUTORCH_ROOT=path/to/executorch -DCMAKE_BUILD_TYPE=Release \
#       -DCMAKE_TOOLCHAIN_FILE=$ANDROID_NDK/build/cmake/android.toolchain.cmake \
#       -DANDROID_ABI=arm64-v8a -DANDROID_PLATFORM=android-26
#   cmake --build build --target ettap_runner
#
# That has XNNPACK. Add what else you need:
#
#   Vulkan     -DEXECUTORCH_BUILD_VULKAN=ON, with the Vulkan SDK's glslc on the PATH. The NDK's own
#              does not do.
#   QNN        -DEXECUTORCH_BUILD_QNN=ON -DQNN_SDK_ROOT=path/to/sdk -DANDROID_PLATFORM=android-30.
#              Without QNN_SDK_ROOT, ExecuTorch downloads an SDK.
#   An ETDump  -DEXECUTORCH_ENABLE_EVENT_TRACER=ON
#
# On arm64 it has torchao's low-bit kernels, whose build needs the Python that has torch.
# -DEXECUTORCH_BUILD_KERNELS_TORCHAO=OFF leaves them out.
#
# For iOS, take ExecuTorch's third-party/ios-cmake/ios.toolchain.cmake, with -DPLATFORM=OS64 and
# -DEXECUTORCH_BUILD_COREML=ON. Without EXECUTORCH_ROOT it takes an installed wheel: give that
# package's folder as CMAKE_PREFIX_PATH.
cmake_minimum_required(VERSION 3.28)
project(ettap_runner C CXX)
set(CMAKE_CXX_STANDARD 17)

add_executable(ettap_runner ettap_runner.cpp)
target_link_libraries(ettap_runner PRIVATE ${CMAKE_DL_LIBS})

if(EXECUTORCH_ROOT)
  foreach(part XNNPACK KERNELS_OPTIMIZED KERNELS_QUANTIZED KERNELS_LLM EXTENSION_DATA_LOADER
          EXTENSION_FLAT_TENSOR EXTENSION_MODULE EXTENSION_NAMED_DATA_MAP EXTENSION_TENSOR)
    option(EXECUTORCH_BUILD_${part} "" ON)
  endforeach()
  option(EXECUTORCH_BUILD_EXECUTOR_RUNNER "" OFF)
  option(EXECUTORCH_ENABLE_LOGGING "Why a program fails is only in the log" ON)
  option(EXECUTORCH_XNNPACK_ENABLE_WEIGHT_CACHE "As in the builds for Android and iOS" ON)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)")
    option(EXECUTORCH_BUILD_KERNELS_TORCHAO "As in the builds for iOS" ON)
  endif()
  if(EXECUTORCH_ENABLE_EVENT_TRACER)
    option(EXECUTORCH_BUILD_DEVTOOLS "The tracer needs it" ON)
  endif()
  add_subdirectory(${EXECUTORCH_ROOT} executorch EXCLUDE_FROM_ALL)
  target_link_libraries(
    ettap_runner PRIVATE executorch extension_module_static extension_tensor executorch::backends
                         executorch::kernels)
  if(TARGET custom_ops)
    target_link_libraries(ettap_runner PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,custom_ops>)
  endif()
  if(EXECUTORCH_ENABLE_EVENT_TRACER)
    target_compile_definitions(ettap_runner PRIVATE ET_EVENT_TRACER_ENABLED)
    target_link_libraries(ettap_runner PRIVATE etdump flatccrt)
  endif()
  if(TARGET qnn_executorch_backend) # ettap pushes the libraries that lie beside the runner.
    add_custom_command(
      TARGET ettap_runner POST_BUILD
      COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:qnn_executorch_backend>
              $<TARGET_FILE_DIR:ettap_runner>)
  endif()
else()
  find_package(executorch REQUIRED)
  foreach(part runtime etdump kernels_optimized kernels_quantized kernels_torchao backend_xnnpack
          backend_coreml)
    if(TARGET executorch::${part})
      target_link_libraries(ettap_runner PRIVATE executorch::${part})
    endif()
  endforeach()
endif()
