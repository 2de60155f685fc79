/* SPDX-License-Identifier: MIT */
#ifndef SIM_H
#define SIM_H

#include <linux/pci.h>
#include <linux/proc_fs.h>

#define SIM_MAX_GPUS 8
#define SIM_VENDOR_ASPEED 0x1a03

/* A card's DRM nodes. Either may be absent. */
struct sim_drm {
	struct device *card, *render;
};

int sim_drm_init(void);
int sim_drm_add(struct sim_drm *drm, struct pci_dev *parent, struct module *driver, bool renders);
void sim_drm_remove(struct sim_drm *drm);

int sim_gpus_init(struct proc_dir_entry *driver);
void sim_gpus_exit(void);
bool sim_gpu_exists(unsigned int minor);
int sim_gpu_open(unsigned int minor);
struct pci_dev *sim_gpu_at(unsigned int index);

void sim_mig_init(struct proc_dir_entry *driver);
void sim_mig_exit(void);

#endif
