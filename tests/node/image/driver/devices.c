// SPDX-License-Identifier: MIT
/*
 * A stand-in for NVIDIA's driver: its device numbers and procfs files, and nothing behind them.
 * A device filter acts at open, so an open that succeeds is all that a test needs.
 */
#include <linux/fs.h>
#include <linux/module.h>

#include "sim.h"

#define NVIDIA_MAJOR 195
#define GPU_MINORS 248

static unsigned int spare_majors;
module_param(spare_majors, uint, 0444);
MODULE_PARM_DESC(spare_majors, "dynamic majors (0-4) to use up first, so that a reload renumbers");

static int sim_open(struct inode *inode, struct file *file)
{
	bool is_gpu = imajor(inode) == NVIDIA_MAJOR && iminor(inode) < GPU_MINORS;

	return is_gpu ? sim_gpu_open(iminor(inode)) : 0;
}

/* The owner makes an open descriptor pin the module, as with the real driver. */
static const struct file_operations sim_fops = { .owner = THIS_MODULE, .open = sim_open };

static struct range_of_minors {
	const char *name;
	unsigned int major, first, count;
	/* Registered only when spare_majors is at least this. */
	unsigned int spare;
	bool registered;
} ranges[] = {
	{ "nvidia", NVIDIA_MAJOR, 0, GPU_MINORS },
	{ "nvidia-modeset", NVIDIA_MAJOR, 254, 1 },
	{ "nvidiactl", NVIDIA_MAJOR, 255, 1 },
	{ "spare1", 0, 0, 8192, 1 },
	{ "spare2", 0, 0, 8192, 2 },
	{ "spare3", 0, 0, 8192, 3 },
	{ "spare4", 0, 0, 8192, 4 },
	{ "nvidia-caps", 0, 0, 8192 },
	{ "nvidia-uvm", 0, 0, 2 },
};

static void sim_remove(void)
{
	struct range_of_minors *r;

	for (r = ranges; r < ranges + ARRAY_SIZE(ranges); r++)
		if (r->registered)
			__unregister_chrdev(r->major, r->first, r->count, r->name);
	remove_proc_subtree("driver/nvidia", NULL);
}

static int __init sim_init(void)
{
	struct proc_dir_entry *driver = proc_mkdir("driver/nvidia", NULL);
	struct range_of_minors *r;
	int result = 0;

	if (!driver)
		return -ENOMEM;
	for (r = ranges; result >= 0 && r < ranges + ARRAY_SIZE(ranges); r++) {
		if (r->spare > spare_majors)
			continue;
		result = __register_chrdev(r->major, r->first, r->count, r->name, &sim_fops);
		r->registered = result >= 0;
		if (result > 0)
			r->major = result;
	}
	if (result >= 0)
		result = sim_gpus_init(driver);
	if (result < 0) {
		sim_remove();
		return result;
	}
	sim_mig_init(driver);
	return 0;
}

static void __exit sim_exit(void)
{
	sim_mig_exit();
	sim_gpus_exit();
	sim_remove();
}

module_init(sim_init);
module_exit(sim_exit);
MODULE_DESCRIPTION("Simulated NVIDIA GPUs for gpu-gate's test node");
MODULE_LICENSE("Dual MIT/GPL");
