// SPDX-License-Identifier: MIT
/* Gives each NVIDIA GPU a card and a render node. Like the real one, it loads apart from the driver. */
#include <linux/module.h>

#include "sim.h"

static struct sim_drm nodes[SIM_MAX_GPUS];

static void remove_nodes(void)
{
	unsigned int i;

	for (i = 0; i < SIM_MAX_GPUS; i++)
		sim_drm_remove(&nodes[i]);
}

static int __init add_nodes(void)
{
	unsigned int i;
	int result = 0;

	for (i = 0; i < SIM_MAX_GPUS && !result; i++) {
		const struct sim_gpu *gpu = sim_gpu_at(i);

		if (gpu)
			result = sim_drm_add(&nodes[i], &gpu->device->dev, THIS_MODULE, true);
	}
	if (result)
		remove_nodes();
	return result;
}

module_init(add_nodes);
module_exit(remove_nodes);
MODULE_DESCRIPTION("Simulated DRM nodes of NVIDIA GPUs for gpu-gate's test node");
MODULE_LICENSE("Dual MIT/GPL");
