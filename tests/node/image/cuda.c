/*
 * A stand-in for the three calls of libcuda.so.1 that the self-test makes. The real one finds no GPU
 * on the simulated driver. This one has those that NVML has, narrowed by CUDA_VISIBLE_DEVICES.
 * While /run/gpu-sim/cuda-reversed exists, it numbers them backwards.
 */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SUCCESS = 0, NO_DEVICE = 100, INVALID_DEVICE = 101, UNKNOWN = 999 };
enum { MAX_GPUS = 8, UUID_BYTES = 16 };

int nvmlInit_v2(void);
int nvmlDeviceGetCount_v2(unsigned int *count);
int nvmlDeviceGetHandleByIndex_v2(unsigned int index, void **handle);
int nvmlDeviceGetUUID(void *handle, char *uuid, unsigned int size);

/* NVML's index of each of CUDA's devices. */
static unsigned int devices[MAX_GPUS];
static int device_count;

int cuInit(unsigned int flags __attribute__((unused)))
{
	const char *visible = getenv("CUDA_VISIBLE_DEVICES") ?: "0,1,2,3,4,5,6,7";
	int is_reversed = access("/run/gpu-sim/cuda-reversed", F_OK) == 0, length;
	unsigned int count, number;

	if (nvmlInit_v2() || nvmlDeviceGetCount_v2(&count))
		return NO_DEVICE;
	while (device_count < MAX_GPUS && sscanf(visible, "%u%n", &number, &length) == 1 &&
	       number < count) {
		devices[device_count++] = is_reversed ? count - 1 - number : number;
		visible += length + (visible[length] == ',');
	}
	return device_count ? SUCCESS : NO_DEVICE;
}

int cuDeviceGet(int *device, int ordinal)
{
	*device = ordinal;
	return ordinal < device_count ? SUCCESS : INVALID_DEVICE;
}

int cuDeviceGetUuid(unsigned char *uuid, int device)
{
	char text[96], *digits = text + sizeof("GPU-") - 1;
	void *handle;

	if (nvmlDeviceGetHandleByIndex_v2(devices[device], &handle) ||
	    nvmlDeviceGetUUID(handle, text, sizeof(text)))
		return UNKNOWN;
	for (int i = 0; i < UUID_BYTES; i++, digits += 2) {
		digits += *digits == '-';
		sscanf(digits, "%2hhx", &uuid[i]);
	}
	return SUCCESS;
}
