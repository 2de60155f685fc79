// SPDX-License-Identifier: MIT
/* The GPUs that the driver is bound to, and what happens when one is opened. */
#include <linux/module.h>
#include <linux/sched.h>

#include "sim.h"

static unsigned int gpu_count = SIM_MAX_GPUS;
module_param_named(gpus, gpu_count, uint, 0444);
MODULE_PARM_DESC(gpus, "how many GPUs there are (0-8)");

/* Out of PCI order, so that code which takes an index for a minor fails its tests. */
static unsigned int minors[SIM_MAX_GPUS] = { 2, 3, 0, 1, 6, 7, 4, 5 };
module_param_array(minors, uint, NULL, 0444);
MODULE_PARM_DESC(minors, "each GPU's minor, in PCI order");

static int lost = -1;
module_param(lost, int, 0644);
MODULE_PARM_DESC(lost, "the minor of a GPU that has fallen off the bus: listed, but does not open");

unsigned int sim_persistence = 1;
module_param_named(persistence, sim_persistence, uint, 0644);
MODULE_PARM_DESC(persistence, "whether persistence mode is on (1 or 0)");

static unsigned int start_ms;
module_param(start_ms, uint, 0644);
MODULE_PARM_DESC(start_ms, "without persistence, the time to open a GPU that nobody has open");

static struct proc_dir_entry *gpus_dir;

static struct sim_gpu gpus[SIM_MAX_GPUS] = {
	{ .bus = 0x3b, .uuid = "GPU-7c1e52a4-90d3-4b6f-8a17-3e5c0d9b2f60" },
	{ .bus = 0x4c, .uuid = "GPU-7c9b03e8-21af-45c2-b6d4-81f7a3c05e91" },
	{ .bus = 0x5d, .uuid = "GPU-1f48d6b0-7e35-4a98-9c02-d4b61e87a3f2" },
	{ .bus = 0x86, .uuid = "GPU-a3d07f19-c864-4e1b-a5f9-260b9d4c78e3" },
	{ .bus = 0x9a, .uuid = "GPU-52e6b8cd-0b97-43d5-8e60-f9a2471c3b04" },
	{ .bus = 0xaf, .uuid = "GPU-e8157a36-4dc0-49fe-b13a-5c78e02f96d5" },
	{ .bus = 0xc3, .uuid = "GPU-09bc4e72-f518-4687-97cb-a03d6f51e246" },
	{ .bus = 0xd8, .uuid = "GPU-c6f2915b-8a4e-4c30-82e5-7b19c4a8d0f7" },
};

struct sim_gpu *sim_gpu_at(unsigned int index)
{
	return index < SIM_MAX_GPUS && gpus[index].device ? &gpus[index] : NULL;
}
EXPORT_SYMBOL(sim_gpu_at);

struct sim_gpu *sim_gpu_with(unsigned int minor)
{
	unsigned int i;

	for (i = 0; i < gpu_count; i++)
		if (gpus[i].device && gpus[i].minor == minor)
			return &gpus[i];
	return NULL;
}

bool sim_gpu_is_lost(const struct sim_gpu *gpu)
{
	return !gpu->device || gpu->minor == lost;
}

int sim_gpu_open(unsigned int minor)
{
	struct sim_gpu *gpu = sim_gpu_with(minor);

	if (!gpu)
		return -ENODEV;
	if (sim_gpu_is_lost(gpu))
		return -EIO;
	if (!sim_persistence && start_ms && !atomic_read(&gpu->opens))
		if (schedule_timeout_killable(msecs_to_jiffies(start_ms)))
			return -EINTR;
	atomic_inc(&gpu->opens);
	gpu->was_started = true;
	return 0;
}

/* The GPU may have been unbound since it was opened. */
void sim_gpu_close(unsigned int minor)
{
	unsigned int i;

	for (i = 0; i < gpu_count; i++)
		if (gpus[i].minor == minor)
			atomic_dec(&gpus[i].opens);
}

/* gpu-sim reads this, since the `information` files count their reads and may hang. */
static int get_bound(char *text, const struct kernel_param *param)
{
	unsigned int i;
	int length = 0;

	for (i = 0; i < gpu_count; i++)
		if (gpus[i].device)
			length += sprintf(text + length, "%u %s\n", gpus[i].minor, gpus[i].uuid);
	return length;
}

static int refuse(const char *text, const struct kernel_param *param)
{
	return -EPERM;
}

static const struct kernel_param_ops bound_ops = { .get = get_bound, .set = refuse };
module_param_cb(bound, &bound_ops, NULL, 0444);
MODULE_PARM_DESC(bound, "the minor and UUID of each GPU that the driver is bound to");

static int probe(struct pci_dev *device, const struct pci_device_id *id)
{
	struct sim_gpu *gpu = gpus;
	struct proc_dir_entry *dir;

	while (gpu < gpus + gpu_count && gpu->bus != device->bus->number)
		gpu++;
	if (gpu == gpus + gpu_count)
		return -ENODEV;
	gpu->index = gpu - gpus;
	gpu->minor = minors[gpu->index];
	dir = proc_mkdir(pci_name(device), gpus_dir);
	if (!dir || sim_information_add(dir, gpu))
		return -ENOMEM;
	gpu->device = device;
	pci_set_drvdata(device, gpu);
	return 0;
}

static void remove(struct pci_dev *device)
{
	struct sim_gpu *gpu = pci_get_drvdata(device);

	remove_proc_subtree(pci_name(device), gpus_dir);
	gpu->device = NULL;
	gpu->was_started = false;
}

static const struct pci_device_id ids[] = { { PCI_DEVICE(PCI_VENDOR_ID_NVIDIA, PCI_ANY_ID) }, {} };
static struct pci_driver pci_driver = {
	.name = "nvidia", .id_table = ids, .probe = probe, .remove = remove,
};

int sim_gpus_init(struct proc_dir_entry *driver)
{
	if (gpu_count > SIM_MAX_GPUS)
		return -EINVAL;
	gpus_dir = proc_mkdir("gpus", driver);
	return gpus_dir ? pci_register_driver(&pci_driver) : -ENOMEM;
}

void sim_gpus_exit(void)
{
	pci_unregister_driver(&pci_driver);
}
