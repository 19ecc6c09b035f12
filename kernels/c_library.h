// Stands in for the C library's headers, which NVRTC lacks. It has the maths functions, printf and assert built in.
#ifndef ATTNFUZZ_C_LIBRARY
#define ATTNFUZZ_C_LIBRARY

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long long uint64_t;
typedef unsigned long long uintptr_t;

#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define FLT_MAX 3.402823466e+38f
#define FLT_MIN 1.175494351e-38f
#define FLT_EPSILON 1.192092896e-07f
#define NAN __uint_as_float(0x7fffffffu)
#define M_LOG2E 1.4426950408889634
#define M_LN2 0.6931471805599453

#endif
