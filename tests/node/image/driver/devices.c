// SPDX-License-Identifier: MIT
/* A stand-in for NVIDIA's driver. This file has its device numbers, and loads the other parts. */
#include <linux/fs.h>
#include <linux/module.h>
#include <linux/seq_file.h>
#include <linux/slab.h>

#include "sim.h"

#define NVIDIA_MAJOR 195
#define GPU_MINORS 248
#define NVIDIA_IOCTLS 'F'

static unsigned int spare_majors;
module_param(spare_majors, uint, 0444);
MODULE_PARM_DESC(spare_majors, "dynamic majors (0-4) to use up first, so that a reload renumbers");

static int open_gpu(struct inode *inode, struct file *file)
{
	return sim_gpu_open(iminor(inode));
}

static int close_gpu(struct inode *inode, struct file *file)
{
	sim_context_end(file);
	sim_gpu_close(iminor(inode));
	return 0;
}

static long gpu_ioctl(struct file *file, unsigned int command, unsigned long argument)
{
	/* Those that NVML makes on a GPU's node need only succeed. */
	if (_IOC_TYPE(command) == NVIDIA_IOCTLS)
		return 0;
	return sim_private_gpu_ioctl(file, command, argument);
}

static int open_control(struct inode *inode, struct file *file)
{
	struct sim_client *client = kzalloc(sizeof(*client), GFP_KERNEL);

	if (!client)
		return -ENOMEM;
	xa_init(&client->objects);
	file->private_data = client;
	return 0;
}

static int close_control(struct inode *inode, struct file *file)
{
	struct sim_client *client = file->private_data;

	xa_destroy(&client->objects);
	kfree(client);
	return 0;
}

static long control_ioctl(struct file *file, unsigned int command, unsigned long argument)
{
	if (_IOC_TYPE(command) == NVIDIA_IOCTLS)
		return sim_nvidia_ioctl(file->private_data, command, argument);
	return sim_private_control_ioctl(command, argument);
}

/* The owner makes an open descriptor pin the module, as with the real driver. */
static const struct file_operations gpu_fops = {
	.owner = THIS_MODULE,
	.open = open_gpu,
	.release = close_gpu,
	.unlocked_ioctl = gpu_ioctl,
};
static const struct file_operations control_fops = {
	.owner = THIS_MODULE,
	.open = open_control,
	.release = close_control,
	.unlocked_ioctl = control_ioctl,
};
static const struct file_operations idle_fops = { .owner = THIS_MODULE };

static struct range_of_minors {
	const char *name;
	unsigned int major, first, count;
	const struct file_operations *fops;
	/* Registered only when spare_majors is at least this. */
	unsigned int spare;
	bool registered;
} ranges[] = {
	{ "nvidia", NVIDIA_MAJOR, 0, GPU_MINORS, &gpu_fops },
	{ "nvidia-modeset", NVIDIA_MAJOR, 254, 1, &idle_fops },
	{ "nvidiactl", NVIDIA_MAJOR, 255, 1, &control_fops },
	{ "spare1", 0, 0, 8192, &idle_fops, 1 },
	{ "spare2", 0, 0, 8192, &idle_fops, 2 },
	{ "spare3", 0, 0, 8192, &idle_fops, 3 },
	{ "spare4", 0, 0, 8192, &idle_fops, 4 },
	{ "nvidia-caps", 0, 0, 8192, &idle_fops },
	{ "nvidia-uvm", 0, 0, 2, &idle_fops },
};

/* NVIDIA's libraries make missing nodes, and reset the owner and mode of others, by this file. */
static int show_params(struct seq_file *out, void *unused)
{
	seq_printf(out, "ModifyDeviceFiles: 1\nDeviceFileUID: 0\nDeviceFileGID: 0\n"
			"DeviceFileMode: %u\n", 0666);
	return 0;
}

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
		result = __register_chrdev(r->major, r->first, r->count, r->name, r->fops);
		r->registered = result >= 0;
		if (result > 0)
			r->major = result;
	}
	if (result >= 0 && !proc_create_single("params", 0444, driver, show_params))
		result = -ENOMEM;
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
	sim_information_exit();
	sim_mig_exit();
	sim_gpus_exit();
	sim_remove();
}

module_init(sim_init);
module_exit(sim_exit);
MODULE_DESCRIPTION("Simulated NVIDIA GPUs for gpu-gate's test node");
MODULE_VERSION(SIM_VERSION);
MODULE_LICENSE("Dual MIT/GPL");
