// The OpenCL loader, opened at run time.
#pragma once

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include <memory>
#include <string>

#include "base/shared_library.hpp"

namespace meshmul::opencl {

struct Loader {
  SharedLibrary library = {"MESHMUL_OPENCL_LOADER", {"libOpenCL.so.1", "libOpenCL.so"}};
  // NOLINTBEGIN(readability-identifier-naming)
  MESHMUL_IMPORT(clGetPlatformIDs);
  MESHMUL_IMPORT(clGetDeviceIDs);
  MESHMUL_IMPORT(clGetDeviceInfo);
  MESHMUL_IMPORT(clCreateContext);
  MESHMUL_IMPORT(clCreateCommandQueue);
  MESHMUL_IMPORT(clCreateBuffer);
  MESHMUL_IMPORT(clReleaseMemObject);
  MESHMUL_IMPORT(clEnqueueWriteBuffer);
  MESHMUL_IMPORT(clEnqueueReadBuffer);
  MESHMUL_IMPORT(clEnqueueFillBuffer);
  MESHMUL_IMPORT(clEnqueueNDRangeKernel);
  MESHMUL_IMPORT(clFlush);
  MESHMUL_IMPORT(clFinish);
  MESHMUL_IMPORT(clWaitForEvents);
  MESHMUL_IMPORT(clGetEventProfilingInfo);
  MESHMUL_IMPORT(clReleaseEvent);
  MESHMUL_IMPORT(clCreateProgramWithSource);
  MESHMUL_IMPORT(clCreateProgramWithBinary);
  MESHMUL_IMPORT(clBuildProgram);
  MESHMUL_IMPORT(clGetProgramInfo);
  MESHMUL_IMPORT(clGetProgramBuildInfo);
  MESHMUL_IMPORT(clReleaseProgram);
  MESHMUL_IMPORT(clCreateKernel);
  MESHMUL_IMPORT(clSetKernelArg);
  // NOLINTEND(readability-identifier-naming)
};

/// Throws ValueError if it cannot be opened.
const Loader& loader();

/// Throws MemoryError or Error, naming the call, unless it succeeded.
void check(cl_int status, const char* call);

#define MESHMUL_OPENCL(function, ...) check(loader().function(__VA_ARGS__), #function)

/// The same for a function that returns an object, and takes its status last.
#define MESHMUL_OPENCL_CREATE(function, ...)                   \
  [&] {                                                        \
    cl_int status = CL_SUCCESS;                                \
    const auto made = loader().function(__VA_ARGS__, &status); \
    check(status, #function);                                  \
    return made;                                               \
  }()

}  // namespace meshmul::opencl
