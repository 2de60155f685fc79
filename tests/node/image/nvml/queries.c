/* The questions about one GPU or slice. The structures are those that NVIDIA's nvml.h documents. */
#include <stdio.h>
#include <sys/ioctl.h>

#include "nvml.h"

#define MIB (1024ULL * 1024)
#define NO_INSTANCE 0xffffffff

static enum result copy_text(const char *text, char *out, unsigned int size)
{
	return (unsigned int)snprintf(out, size, "%s", text) < size ? SUCCESS : INSUFFICIENT_SIZE;
}

static bool read_state(const struct device *device, struct sim_gpu_state *state)
{
	return ioctl(device->fd, SIM_GET_STATE, state) == 0;
}

enum result nvmlDeviceGetUUID(struct device *device, char *uuid, unsigned int size)
{
	struct sim_gpu_state state;

	if (!read_state(device, &state))
		return GPU_IS_LOST;
	return copy_text(device->uuid, uuid, size);
}

enum result nvmlDeviceGetName(struct device *device, char *name, unsigned int size)
{
	return copy_text(device->is_slice ? SIM_MODEL " MIG 1g.10gb" : SIM_MODEL, name, size);
}

enum result nvmlDeviceGetMinorNumber(struct device *device, unsigned int *minor)
{
	*minor = device->minor;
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

struct pci {
	char short_address[16];
	unsigned int domain, bus, slot, id, subsystem_id;
	char address[32];
};

enum result nvmlDeviceGetPciInfo_v3(struct device *device, struct pci *pci)
{
	struct sim_gpu_state state;
	unsigned char bus;

	if (!read_state(device, &state))
		return GPU_IS_LOST;
	bus = state.bus;
	*pci = (struct pci){ .bus = bus, .id = SIM_PCI_ID, .subsystem_id = SIM_PCI_SUBSYSTEM_ID };
	snprintf(pci->short_address, sizeof(pci->short_address), "0000:%02X:00.0", bus);
	snprintf(pci->address, sizeof(pci->address), "00000000:%02X:00.0", bus);
	return SUCCESS;
}

enum result nvmlDeviceGetPersistenceMode(struct device *device, unsigned int *is_on)
{
	struct sim_gpu_state state;

	if (!read_state(device, &state))
		return GPU_IS_LOST;
	*is_on = state.persistence;
	return SUCCESS;
}

struct memory {
	unsigned int version;
	unsigned long long total, reserved, free, used;
};

enum result nvmlDeviceGetMemoryInfo_v2(struct device *device, struct memory *memory)
{
	struct sim_gpu_state state;

	if (!read_state(device, &state))
		return GPU_IS_LOST;
	memory->total = (device->is_slice ? SIM_TOTAL_MIB / 8 : SIM_TOTAL_MIB) * MIB;
	memory->used = device->is_slice ? 0 : state.used_mib * MIB;
	memory->free = memory->total - memory->used;
	memory->reserved = 0;
	return SUCCESS;
}

struct utilization {
	unsigned int gpu, memory;
};

/* Under MIG there is no such figure, for a slice or for its parent. */
enum result nvmlDeviceGetUtilizationRates(struct device *device, struct utilization *rates)
{
	struct sim_gpu_state state;

	if (device->has_mig)
		return NOT_SUPPORTED;
	if (!read_state(device, &state))
		return GPU_IS_LOST;
	*rates = (struct utilization){ .gpu = state.load_percent };
	return SUCCESS;
}

struct process {
	unsigned int pid;
	unsigned long long used_memory;
	unsigned int gi, ci;
};

/* The count comes in as the room in the list, and goes out as the number of processes. */
static enum result list_processes(const struct device *device, enum sim_context_kind kind,
				  unsigned int *count, struct process *list)
{
	struct sim_processes found = { .kind = kind };
	unsigned int room = *count;

	if (device->has_mig)
		return NOT_SUPPORTED;
	if (ioctl(device->fd, SIM_GET_PROCESSES, &found) < 0)
		return GPU_IS_LOST;
	*count = found.count;
	if (found.count > room)
		return INSUFFICIENT_SIZE;
	for (unsigned int i = 0; i < found.count; i++)
		list[i] = (struct process){ found.pids[i], 0, NO_INSTANCE, NO_INSTANCE };
	return SUCCESS;
}

enum result nvmlDeviceGetComputeRunningProcesses_v3(struct device *device, unsigned int *count,
						    struct process *list)
{
	return list_processes(device, SIM_COMPUTE, count, list);
}

enum result nvmlDeviceGetGraphicsRunningProcesses_v3(struct device *device, unsigned int *count,
						     struct process *list)
{
	return list_processes(device, SIM_GRAPHICS, count, list);
}

/* Nothing here runs through an MPS server. */
enum result nvmlDeviceGetMPSComputeRunningProcesses_v3(struct device *device, unsigned int *count,
						       struct process *list __attribute__((unused)))
{
	*count = 0;
	return device->has_mig ? NOT_SUPPORTED : SUCCESS;
}
