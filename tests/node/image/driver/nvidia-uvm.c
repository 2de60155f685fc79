// SPDX-License-Identifier: MIT
/*
 * A module with nothing but a name. Unless one of this name is loaded, NVIDIA's NVML runs modprobe
 * each time that root starts it. The device numbers of nvidia-uvm are in devices.c.
 */
#include <linux/module.h>

MODULE_DESCRIPTION("The name of NVIDIA's memory module, for gpu-gate's test node");
MODULE_LICENSE("Dual MIT/GPL");
