/* SPDX-License-Identifier: MIT */
#ifndef SIM_H
#define SIM_H

#include <linux/proc_fs.h>

#define SIM_MAX_GPUS 8

int sim_gpus_init(struct proc_dir_entry *driver);
bool sim_gpu_exists(unsigned int minor);

void sim_mig_init(struct proc_dir_entry *driver);
void sim_mig_exit(void);

#endif
