/* Starting and stopping NVML, and the handles of the GPUs and slices that it finds. */
#include <errno.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "nvml.h"

static struct device gpus[SIM_MAX_GPUS], slices[SIM_MAX_GPUS][MIG_SLOTS];
static unsigned int gpu_count;
static int control = -1;

/* gpu-sim keeps each slice's UUID in a file named MINOR:GI:CI. */
static void find_slices(struct device *gpu)
{
	glob_t found = { 0 };
	char pattern[64];

	snprintf(pattern, sizeof(pattern), "/run/gpu-sim/slices/%u:*", gpu->minor);
	glob(pattern, 0, NULL, &found);
	gpu->has_mig = found.gl_pathc > 0;
	for (size_t i = 0; i < found.gl_pathc && gpu->slice_count < MIG_SLOTS; i++) {
		struct device slice = { .minor = gpu->minor, .fd = gpu->fd };

		slice.is_slice = slice.has_mig = true;
		sscanf(strrchr(found.gl_pathv[i], '/'), "/%*u:%u:%u", &slice.gi, &slice.ci);
		if (scan(found.gl_pathv[i], "%95s", slice.uuid) && can_open_slice(&slice))
			gpu->slices[gpu->slice_count++] = slice;
	}
	globfree(&found);
}

/* A GPU that does not open, for whatever reason, is left out, and the later ones move up. */
static void add_gpu(unsigned int minor)
{
	struct device gpu = { .minor = minor, .fd = open_gpu(minor), .slices = slices[gpu_count] };
	struct sim_gpu_state state;

	if (gpu.fd < 0)
		return;
	if (ioctl(gpu.fd, SIM_GET_STATE, &state) < 0) {
		close(gpu.fd);
		return;
	}
	strcpy(gpu.uuid, state.uuid);
	find_slices(&gpu);
	gpus[gpu_count++] = gpu;
}

enum result nvmlInit_v2(void)
{
	struct sim_gpu_list list = { 0 };
	char fault[16] = "";

	scan("/run/gpu-sim/nvml", "%15s", fault);
	if (!strcmp(fault, "mismatch"))
		return LIB_RM_VERSION_MISMATCH;
	if (control >= 0)
		return SUCCESS;
	if (access("/sys/module/nvidia/initstate", F_OK) < 0)
		return DRIVER_NOT_LOADED;
	control = open_control();
	if (control < 0 && errno == EPERM)
		return UNKNOWN;
	if (control < 0)
		return errno == EACCES ? NO_PERMISSION : DRIVER_NOT_LOADED;
	while (!strcmp(fault, "hang"))
		pause();
	ioctl(control, SIM_LIST_GPUS, &list);
	if (list.count == 0) {
		close(control);
		control = -1;
		return GPU_NOT_FOUND;
	}
	for (unsigned int i = 0; i < list.count; i++)
		add_gpu(list.minors[i]);
	return SUCCESS;
}

enum result nvmlShutdown(void)
{
	if (control < 0)
		return SUCCESS;
	for (; gpu_count; gpu_count--)
		close(gpus[gpu_count - 1].fd);
	close(control);
	control = -1;
	return SUCCESS;
}

enum result nvmlDeviceGetCount_v2(unsigned int *count)
{
	*count = gpu_count;
	return control < 0 ? UNINITIALIZED : SUCCESS;
}

enum result nvmlDeviceGetHandleByIndex_v2(unsigned int index, struct device **handle)
{
	if (index >= gpu_count)
		return INVALID_ARGUMENT;
	*handle = &gpus[index];
	return SUCCESS;
}

enum result nvmlDeviceGetMaxMigDeviceCount(struct device *device, unsigned int *count)
{
	*count = device->has_mig && !device->is_slice ? MIG_SLOTS : 0;
	return SUCCESS;
}

enum result nvmlDeviceGetMigDeviceHandleByIndex(struct device *gpu, unsigned int slot,
						struct device **handle)
{
	if (gpu->is_slice || slot >= MIG_SLOTS)
		return INVALID_ARGUMENT;
	if (slot >= gpu->slice_count)
		return NOT_FOUND;
	*handle = &gpu->slices[slot];
	return SUCCESS;
}
