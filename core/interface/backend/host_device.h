/* Marks a formula that both back ends compile. */
#ifndef QV_BACKEND_HOST_DEVICE_H
#define QV_BACKEND_HOST_DEVICE_H

#ifdef __CUDACC__
#define QV_HOST_DEVICE static __host__ __device__ __forceinline__
#else
#define QV_HOST_DEVICE static inline
#endif

#endif
