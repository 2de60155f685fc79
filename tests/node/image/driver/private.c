// SPDX-License-Identifier: MIT
/* Answers the ioctls of private.h. */
#include <linux/string.h>
#include <linux/uaccess.h>

#include "sim.h"

long sim_private_control_ioctl(unsigned int command, unsigned long argument)
{
	struct sim_gpu_list list = {};
	unsigned int i;

	if (command != SIM_LIST_GPUS)
		return -ENOTTY;
	for (i = 0; i < SIM_MAX_GPUS; i++) {
		const struct sim_gpu *gpu = sim_gpu_at(i);

		if (gpu)
			list.minors[list.count++] = gpu->minor;
	}
	return copy_to_user((void __user *)argument, &list, sizeof(list)) ? -EFAULT : 0;
}

static long get_state(const struct sim_gpu *gpu, struct sim_gpu_state __user *out)
{
	struct sim_gpu_state state = {
		.bus = gpu->bus,
		.persistence = sim_persistence != 0,
		.load_percent = gpu->load_percent,
		.used_mib = gpu->used_mib,
	};

	snprintf(state.uuid, sizeof(state.uuid), "%s", gpu->uuid);
	return copy_to_user(out, &state, sizeof(state)) ? -EFAULT : 0;
}

static long get_processes(const struct sim_gpu *gpu, struct sim_processes __user *out)
{
	struct sim_processes processes = {};

	if (get_user(processes.kind, &out->kind))
		return -EFAULT;
	processes.count = sim_context_pids(gpu, processes.kind, processes.pids);
	return copy_to_user(out, &processes, sizeof(processes)) ? -EFAULT : 0;
}

long sim_private_gpu_ioctl(struct file *file, unsigned int command, unsigned long argument)
{
	struct sim_gpu *gpu = sim_gpu_with(iminor(file_inode(file)));

	if (!gpu || sim_gpu_is_lost(gpu))
		return -EIO;
	switch (command) {
	case SIM_GET_STATE:
		return get_state(gpu, (void __user *)argument);
	case SIM_GET_PROCESSES:
		return get_processes(gpu, (void __user *)argument);
	case SIM_MAKE_CONTEXT:
		return argument > SIM_GRAPHICS ? -EINVAL : sim_context_make(file, gpu, argument);
	default:
		return -ENOTTY;
	}
}
