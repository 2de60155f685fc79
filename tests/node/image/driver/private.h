/* SPDX-License-Identifier: MIT */
/* The ioctls that only the simulated driver has. gpu-probe and the stand-in NVML use them. */
#ifndef PRIVATE_H
#define PRIVATE_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define SIM_MAX_GPUS 8
#define SIM_MAX_PROCESSES 200
#define SIM_MODEL "Simulated GPU"
#define SIM_TOTAL_MIB 81920
/* An H100's, each with the vendor in its low half. */
#define SIM_PCI_ID 0x233010de
#define SIM_PCI_SUBSYSTEM_ID 0x16c110de

enum sim_context_kind { SIM_COMPUTE, SIM_GRAPHICS };

struct sim_gpu_list {
	__u32 count, minors[SIM_MAX_GPUS];
};

struct sim_gpu_state {
	char uuid[48];
	__u32 bus, persistence, load_percent, used_mib;
};

struct sim_processes {
	/* The caller sets the kind. */
	__u32 kind, count, pids[SIM_MAX_PROCESSES];
};

/* On nvidiactl. The list is in PCI order. */
#define SIM_LIST_GPUS _IOR('S', 1, struct sim_gpu_list)

/* On a GPU's node. They fail with EIO if the GPU is lost. */
#define SIM_GET_STATE _IOR('S', 2, struct sim_gpu_state)
#define SIM_GET_PROCESSES _IOWR('S', 3, struct sim_processes)
/* The argument is the kind. The context lasts until the descriptor is closed. */
#define SIM_MAKE_CONTEXT _IO('S', 4)

#endif
