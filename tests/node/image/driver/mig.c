// SPDX-License-Identifier: MIT
/* MIG's capability files, in the layout of the real nv-caps.c. */
#include <linux/module.h>
#include <linux/seq_file.h>
#include <linux/string.h>

#include "sim.h"

#define TABLE_GPUS 32
#define GPU_INSTANCES 15
#define COMPUTE_INSTANCES 8
#define CAP_CONFIG 1
#define CAP_MONITOR 2

/* By GPU minor and GPU instance, a bit for each compute instance. */
struct layout {
	u8 instances[TABLE_GPUS][GPU_INSTANCES];
};

/* All three are guarded by the module's parameter lock. */
static struct layout current_layout;
static struct proc_dir_entry *driver_dir, *capabilities;

static unsigned long gi_minor(unsigned int gpu, unsigned int gi)
{
	return 3 + (gpu * GPU_INSTANCES + gi) * (COMPUTE_INSTANCES + 1);
}

static int show_capability(struct seq_file *out, void *unused)
{
	unsigned long minor = (unsigned long)out->private;

	seq_printf(out, "DeviceFileMinor: %lu\nDeviceFileMode: %u\nDeviceFileModify: 1\n", minor,
		   minor == CAP_CONFIG ? 0400 : 0444);
	return 0;
}

static void add_capability(const char *name, struct proc_dir_entry *dir, unsigned long minor)
{
	if (dir)
		proc_create_single_data(name, 0444, dir, show_capability, (void *)minor);
}

static struct proc_dir_entry *add_dir(struct proc_dir_entry *parent, const char *stem, int number)
{
	char name[16];

	if (number < 0)
		strscpy(name, stem, sizeof(name));
	else
		snprintf(name, sizeof(name), "%s%d", stem, number);
	return parent ? proc_mkdir(name, parent) : NULL;
}

static void publish(void)
{
	struct proc_dir_entry *mig, *instance;
	unsigned int gpu, gi, ci;

	proc_remove(capabilities);
	capabilities = add_dir(driver_dir, "capabilities", -1);
	mig = add_dir(capabilities, "mig", -1);
	add_capability("config", mig, CAP_CONFIG);
	add_capability("monitor", mig, CAP_MONITOR);
	for (gpu = 0; gpu < TABLE_GPUS; gpu++) {
		if (!sim_gpu_with(gpu))
			continue;
		mig = add_dir(add_dir(capabilities, "gpu", gpu), "mig", -1);
		for (gi = 0; gi < GPU_INSTANCES; gi++) {
			u8 present = current_layout.instances[gpu][gi];

			if (!present)
				continue;
			instance = add_dir(mig, "gi", gi);
			add_capability("access", instance, gi_minor(gpu, gi));
			for (ci = 0; ci < COMPUTE_INSTANCES; ci++)
				if (present & BIT(ci))
					add_capability("access", add_dir(instance, "ci", ci),
						       gi_minor(gpu, gi) + 1 + ci);
		}
	}
}

static int set_layout(const char *text, const struct kernel_param *param)
{
	struct layout wanted = {};
	unsigned int gpu, gi, ci;
	int used;

	while (sscanf(text, "%u:%u:%u%n", &gpu, &gi, &ci, &used) == 3) {
		if (gpu >= TABLE_GPUS || gi >= GPU_INSTANCES || ci >= COMPUTE_INSTANCES)
			return -EINVAL;
		wanted.instances[gpu][gi] |= BIT(ci);
		text += used + (text[used] == ',');
	}
	if (*skip_spaces(text))
		return -EINVAL;
	current_layout = wanted;
	publish();
	return 0;
}

static const struct kernel_param_ops layout_ops = { .set = set_layout };
module_param_cb(mig, &layout_ops, NULL, 0200);
MODULE_PARM_DESC(mig, "MIG instances, as MINOR:GI:CI separated by commas");

/* Like the real table, this lists every instance that could exist. */
static int show_table(struct seq_file *out, void *unused)
{
	unsigned int gpu, gi, ci;

	seq_printf(out, "config %d\nmonitor %d\n", CAP_CONFIG, CAP_MONITOR);
	for (gpu = 0; gpu < TABLE_GPUS; gpu++)
		for (gi = 0; gi < GPU_INSTANCES; gi++) {
			seq_printf(out, "gpu%u/gi%u/access %lu\n", gpu, gi, gi_minor(gpu, gi));
			for (ci = 0; ci < COMPUTE_INSTANCES; ci++)
				seq_printf(out, "gpu%u/gi%u/ci%u/access %lu\n", gpu, gi, ci,
					   gi_minor(gpu, gi) + 1 + ci);
		}
	return 0;
}

void sim_mig_init(struct proc_dir_entry *driver)
{
	struct proc_dir_entry *caps = proc_mkdir("driver/nvidia-caps", NULL);

	if (caps)
		proc_create_single("mig-minors", 0444, caps, show_table);
	kernel_param_lock(THIS_MODULE);
	driver_dir = driver;
	publish();
	kernel_param_unlock(THIS_MODULE);
}

void sim_mig_exit(void)
{
	kernel_param_lock(THIS_MODULE);
	driver_dir = NULL;
	publish();
	kernel_param_unlock(THIS_MODULE);
	remove_proc_subtree("driver/nvidia-caps", NULL);
}
