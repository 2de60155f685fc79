/*
 * A stand-in for NVIDIA's libnvidia-ml.so.1, over the simulated driver. It has only the calls that
 * gpu-gate makes. It answers them as the real library does, and also knows MIG and acts out faults.
 */
#ifndef NVML_H
#define NVML_H

#include <stdbool.h>

#include "../driver/private.h"

enum result {
	SUCCESS = 0,
	UNINITIALIZED = 1,
	INVALID_ARGUMENT = 2,
	NOT_SUPPORTED = 3,
	NO_PERMISSION = 4,
	NOT_FOUND = 6,
	INSUFFICIENT_SIZE = 7,
	DRIVER_NOT_LOADED = 9,
	GPU_IS_LOST = 15,
	LIB_RM_VERSION_MISMATCH = 18,
	GPU_NOT_FOUND = 28,
	UNKNOWN = 999,
};

#define MIG_SLOTS 7

/* A GPU, or one of its MIG slices. */
struct device {
	char uuid[96];
	/* A slice shares these two with its GPU. */
	unsigned int minor;
	int fd;
	/* True of a slice, and of a GPU that has any, even if the caller may open none of them. */
	bool has_mig;

	bool is_slice;
	unsigned int gi, ci;

	/* The slices of a GPU that the caller may open. */
	struct device *slices;
	unsigned int slice_count;
};

#pragma GCC visibility push(hidden)
/* Scans the first line of a file that fits the format. */
__attribute__((format(scanf, 2, 3))) bool scan(const char *path, const char *format, ...);
/* Each makes the node first, if it is missing and the caller may. */
int open_control(void);
int open_gpu(unsigned int minor);
bool can_open_slice(const struct device *slice);
#pragma GCC visibility pop

#endif
