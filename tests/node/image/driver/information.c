// SPDX-License-Identifier: MIT
/* /proc/driver/nvidia/gpus/<PCI address>/information, in the format of the real nv-procfs.c. */
#include <linux/module.h>
#include <linux/seq_file.h>
#include <linux/spinlock.h>
#include <linux/string.h>
#include <linux/wait.h>

#include "sim.h"

static char uuids[16] = "shown";
module_param_string(uuids, uuids, sizeof(uuids), 0644);
MODULE_PARM_DESC(uuids, "before a first open: shown, masked (up to 580) or omitted (from 590)");

static DEFINE_SPINLOCK(counts_lock);
static unsigned int reads, waiters;
module_param_named(information_reads, reads, uint, 0444);
MODULE_PARM_DESC(information_reads, "how many reads of an information file have begun");
module_param_named(information_waiters, waiters, uint, 0444);
MODULE_PARM_DESC(information_waiters, "how many of them are blocked now");

static const char *const mode_names[] = { "normal", "empty", "hang" };
static enum { NORMAL, EMPTY, HANG } mode;
static DECLARE_WAIT_QUEUE_HEAD(mode_changed);

static int set_mode(const char *text, const struct kernel_param *param)
{
	int found = sysfs_match_string(mode_names, text);

	if (found < 0)
		return found;
	mode = found;
	wake_up_all(&mode_changed);
	return 0;
}

static int get_mode(char *text, const struct kernel_param *param)
{
	return sprintf(text, "%s\n", mode_names[mode]);
}

static const struct kernel_param_ops mode_ops = { .set = set_mode, .get = get_mode };
module_param_cb(information, &mode_ops, NULL, 0644);
MODULE_PARM_DESC(information, "how the information files read: normal, empty or hang");

static void count(unsigned int *counter, int change)
{
	spin_lock(&counts_lock);
	*counter += change;
	spin_unlock(&counts_lock);
}

static int show_information(struct seq_file *out, void *unused)
{
	const struct sim_gpu *gpu = out->private;

	count(&reads, 1);
	if (mode == HANG) {
		count(&waiters, 1);
		/* No signal ends this wait, as none ends one for the real driver's lock. */
		wait_event(mode_changed, mode != HANG);
		count(&waiters, -1);
	}
	if (mode == EMPTY)
		return 0;

	seq_puts(out, "Model: \t\t " SIM_MODEL "\n");
	seq_printf(out, "IRQ:   \t\t %u\n", 210 + gpu->index);
	if (gpu->was_started || sysfs_streq(uuids, "shown"))
		seq_printf(out, "GPU UUID: \t %s\n", gpu->uuid);
	else if (sysfs_streq(uuids, "masked"))
		/* Split so that no compiler reads a trigraph. */
		seq_printf(out, "GPU UUID: \t GPU-%s-%s-%s-%s-%s\n", "????????", "????", "????",
			   "????", "????????????");
	seq_puts(out, "Video BIOS: \t 92.00.45.00.03\n"
		      "Bus Type: \t PCIe\n"
		      "DMA Size: \t 47 bits\n"
		      "DMA Mask: \t 0x7fffffffffff\n");
	seq_printf(out, "Bus Location: \t 0000:%02x:00.0\n", gpu->bus);
	seq_printf(out, "Device Minor: \t %u\n", gpu->minor);
	seq_puts(out, "GPU Firmware: \t N/A\nGPU Excluded:\t No\n");
	return 0;
}

int sim_information_add(struct proc_dir_entry *dir, struct sim_gpu *gpu)
{
	if (!proc_create_single_data("information", 0444, dir, show_information, gpu))
		return -ENOMEM;
	return 0;
}

/* Removing a file waits for its readers, so the blocked ones must go on first. */
void sim_information_exit(void)
{
	set_mode("normal", NULL);
}
