/* SPDX-License-Identifier: MIT */
#ifndef SIM_H
#define SIM_H

#include <linux/fs.h>
#include <linux/pci.h>
#include <linux/proc_fs.h>
#include <linux/xarray.h>

#include "private.h"

#define SIM_VENDOR_ASPEED 0x1a03
/* The version whose structures ioctls.c and controls.c follow, and that nvidia.sh downloads. */
#define SIM_VERSION "550.163.01"

/* A card's DRM nodes. Either may be absent. */
struct sim_drm {
	struct device *card, *render;
};

int sim_drm_init(void);
int sim_drm_add(struct sim_drm *drm, struct device *parent, struct module *driver, bool renders);
void sim_drm_remove(struct sim_drm *drm);

struct sim_kfd_node;

int sim_kfd_init(void);
void sim_kfd_exit(void);
struct sim_kfd_node *sim_kfd_add(struct pci_dev *card, unsigned int partition, dev_t render);
void sim_kfd_remove(struct sim_kfd_node *node);

struct sim_gpu {
	/* The index is its place in PCI order. */
	unsigned int index, minor, bus;
	const char *uuid;
	/* Set while the driver is bound to it. */
	struct pci_dev *device;
	/* The driver learns a UUID when it first starts the GPU, and then keeps it. */
	bool was_started;
	atomic_t opens;
	unsigned int load_percent, used_mib;
};

extern unsigned int sim_persistence;

int sim_gpus_init(struct proc_dir_entry *driver);
void sim_gpus_exit(void);
/* These two return NULL unless the driver is bound to such a GPU. */
struct sim_gpu *sim_gpu_at(unsigned int index);
struct sim_gpu *sim_gpu_with(unsigned int minor);
bool sim_gpu_is_lost(const struct sim_gpu *gpu);
int sim_gpu_open(unsigned int minor);
void sim_gpu_close(unsigned int minor);

int sim_information_add(struct proc_dir_entry *dir, struct sim_gpu *gpu);
void sim_information_exit(void);

void sim_mig_init(struct proc_dir_entry *driver);
void sim_mig_exit(void);

int sim_context_make(struct file *file, struct sim_gpu *gpu, enum sim_context_kind kind);
void sim_context_end(struct file *file);
/* Fills in up to SIM_MAX_PROCESSES pids, and returns how many. */
u32 sim_context_pids(const struct sim_gpu *gpu, enum sim_context_kind kind, u32 *pids);

long sim_private_control_ioctl(unsigned int command, unsigned long argument);
long sim_private_gpu_ioctl(struct file *file, unsigned int command, unsigned long argument);

/* What one open of nvidiactl has set up. */
struct sim_client {
	/* A bit for each GPU's index. */
	unsigned long attached;
	/* From an object's handle to its GPU. */
	struct xarray objects;
};

/* The statuses that NVIDIA's calls return, beside the ioctl's own result. */
enum sim_status {
	STATUS_OK = 0,
	STATUS_GPU_IS_LOST = 0x0f,
	STATUS_INVALID_ARGUMENT = 0x1f,
	STATUS_NOT_SUPPORTED = 0x56,
};

/* How NVIDIA's calls name a GPU. */
static inline u32 sim_gpu_id(const struct sim_gpu *gpu)
{
	return gpu->bus << 8;
}

long sim_nvidia_ioctl(struct sim_client *client, unsigned int command, unsigned long argument);
enum sim_status sim_control(struct sim_client *client, u32 object, u32 command,
			    void __user *data, u32 size);

#endif
