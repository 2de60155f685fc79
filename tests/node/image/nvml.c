/*
 * A stand-in for NVIDIA's libnvidia-ml.so.1, over the simulated driver. It has only the calls that
 * gpu-gate makes, with the signatures and results that nvml.h documents. Its figures are made up.
 */
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#ifndef ROOT
#define ROOT ""
#endif

enum result {
	SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4,
	NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9, GPU_IS_LOST = 15,
	LIB_RM_VERSION_MISMATCH = 18, UNKNOWN = 999,
};

#define MAX_GPUS 8
#define SLOTS 7
#define MIB (1024ULL * 1024)
#define TOTAL_MIB 81920

struct device {
	char pci[16], uuid[96];
	unsigned int minor, gi, ci;
	bool is_slice;
	int fd;
};

static struct device gpus[MAX_GPUS], slices[MAX_GPUS][SLOTS];
static unsigned int gpu_count;
static int control = -1;

/* Scans the first line of a file that fits the format. */
__attribute__((format(scanf, 2, 3))) static bool scan(const char *path, const char *format, ...)
{
	FILE *file = fopen(path, "re");
	char line[256];
	bool found = false;

	while (file && !found && fgets(line, sizeof(line), file)) {
		va_list fields;

		va_start(fields, format);
		found = vsscanf(line, format, fields) > 0;
		va_end(fields);
	}
	if (file)
		fclose(file);
	return found;
}

enum result nvmlInit_v2(void)
{
	char fault[16] = "";
	glob_t found = { 0 };

	scan(ROOT "/run/gpu-sim/nvml", "%15s", fault);
	if (!strcmp(fault, "mismatch"))
		return LIB_RM_VERSION_MISMATCH;
	control = open(ROOT "/dev/nvidiactl", O_RDWR | O_CLOEXEC);
	if (control < 0)
		return errno == EPERM ? UNKNOWN : DRIVER_NOT_LOADED;
	while (!strcmp(fault, "hang"))
		pause();
	glob(ROOT "/proc/driver/nvidia/gpus/*/information", 0, NULL, &found);
	for (gpu_count = 0; gpu_count < found.gl_pathc && gpu_count < MAX_GPUS; gpu_count++) {
		struct device *gpu = &gpus[gpu_count];

		*gpu = (struct device){ .fd = -1 };
		scan(found.gl_pathv[gpu_count], "Bus Location: %15s", gpu->pci);
		scan(found.gl_pathv[gpu_count], "Device Minor: %u", &gpu->minor);
	}
	globfree(&found);
	return SUCCESS;
}

enum result nvmlShutdown(void)
{
	if (control < 0)
		return UNINITIALIZED;
	for (; gpu_count; gpu_count--)
		if (gpus[gpu_count - 1].fd >= 0)
			close(gpus[gpu_count - 1].fd);
	close(control);
	control = -1;
	return SUCCESS;
}

/* The count includes the GPUs that the caller may not open. */
enum result nvmlDeviceGetCount_v2(unsigned int *count)
{
	*count = gpu_count;
	return control < 0 ? UNINITIALIZED : SUCCESS;
}

enum result nvmlDeviceGetHandleByIndex_v2(unsigned int index, struct device **handle)
{
	struct device *gpu;
	char path[256];

	if (index >= gpu_count)
		return INVALID_ARGUMENT;
	gpu = &gpus[index];
	snprintf(path, sizeof(path), ROOT "/dev/nvidia%u", gpu->minor);
	if (gpu->fd < 0 && (gpu->fd = open(path, O_RDWR | O_CLOEXEC)) < 0)
		return errno == EPERM || errno == EACCES ? NO_PERMISSION : GPU_IS_LOST;
	snprintf(path, sizeof(path), ROOT "/proc/driver/nvidia/gpus/%s/information", gpu->pci);
	scan(path, "GPU UUID: %95[^?\n]", gpu->uuid);
	*handle = gpu;
	return SUCCESS;
}

enum result nvmlDeviceGetUUID(struct device *device, char *uuid, unsigned int size)
{
	if (strlen(device->uuid) <= strlen("GPU-"))
		return UNKNOWN;
	return (unsigned int)snprintf(uuid, size, "%s", device->uuid) < size ? SUCCESS : INSUFFICIENT_SIZE;
}

enum result nvmlDeviceGetMinorNumber(struct device *device, unsigned int *minor)
{
	*minor = device->minor;
	return SUCCESS;
}

static void read_usage(const struct device *device, unsigned int *load, unsigned long long *used_mib)
{
	char path[256];

	*load = *used_mib = 0;
	snprintf(path, sizeof(path), ROOT "/run/gpu-sim/usage/%u", device->minor);
	if (!device->is_slice)
		scan(path, "%u %llu", load, used_mib);
}

struct memory {
	unsigned int version;
	unsigned long long total, reserved, free, used;
};

enum result nvmlDeviceGetMemoryInfo_v2(struct device *device, struct memory *memory)
{
	unsigned long long total = device->is_slice ? TOTAL_MIB / 8 : TOTAL_MIB, used;
	unsigned int load;

	read_usage(device, &load, &used);
	*memory = (struct memory){ memory->version, total * MIB, 0, (total - used) * MIB, used * MIB };
	return SUCCESS;
}

enum result nvmlDeviceGetMaxMigDeviceCount(struct device *device, unsigned int *count)
{
	*count = device->is_slice ? 0 : SLOTS;
	return SUCCESS;
}

/* gpu-sim keeps each slice's UUID in a file named MINOR:GI:CI. */
enum result nvmlDeviceGetMigDeviceHandleByIndex(struct device *gpu, unsigned int slot, struct device **handle)
{
	enum result result = NOT_FOUND;
	glob_t found = { 0 };
	char pattern[256];

	if (gpu->is_slice || slot >= SLOTS)
		return INVALID_ARGUMENT;
	snprintf(pattern, sizeof(pattern), ROOT "/run/gpu-sim/slices/%u:*", gpu->minor);
	glob(pattern, 0, NULL, &found);
	if (slot < found.gl_pathc) {
		struct device *slice = *handle = &slices[gpu - gpus][slot];

		slice->is_slice = true;
		sscanf(strrchr(found.gl_pathv[slot], '/'), "/%u:%u:%u", &slice->minor, &slice->gi, &slice->ci);
		scan(found.gl_pathv[slot], "%95s", slice->uuid);
		result = SUCCESS;
	}
	globfree(&found);
	return result;
}

struct utilization {
	unsigned int gpu, memory;
};

/* Under MIG there is no such figure, for a slice or for its parent. */
enum result nvmlDeviceGetUtilizationRates(struct device *device, struct utilization *rates)
{
	unsigned long long used;
	struct device *slice;

	if (device->is_slice || nvmlDeviceGetMigDeviceHandleByIndex(device, 0, &slice) == SUCCESS)
		return NOT_SUPPORTED;
	read_usage(device, &rates->gpu, &used);
	rates->memory = 0;
	return SUCCESS;
}

enum result nvmlDeviceGetGpuInstanceId(struct device *device, unsigned int *id)
{
	*id = device->gi;
	return device->is_slice ? SUCCESS : NOT_SUPPORTED;
}

enum result nvmlDeviceGetComputeInstanceId(struct device *device, unsigned int *id)
{
	*id = device->ci;
	return device->is_slice ? SUCCESS : NOT_SUPPORTED;
}
