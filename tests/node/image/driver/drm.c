// SPDX-License-Identifier: MIT
/*
 * Stands in for the DRM core, which Debian's cloud kernels lack. Nodes are numbered, named and
 * placed in sysfs as drm_drv.c and drm_sysfs.c do it, so udev treats them as real ones.
 */
#include <linux/fs.h>
#include <linux/idr.h>
#include <linux/module.h>
#include <linux/slab.h>

#include "sim.h"

#define DRM_MAJOR 226
#define FIRST_RENDER_MINOR 128
#define MINORS 192

static DEFINE_IDA(minors);
static struct module *drivers[MINORS];

/* An open node keeps its card's driver loaded. */
static int open_node(struct inode *inode, struct file *file)
{
	struct module *driver = iminor(inode) < MINORS ? drivers[iminor(inode)] : NULL;

	file->private_data = driver;
	return driver && try_module_get(driver) ? 0 : -ENODEV;
}

static int close_node(struct inode *inode, struct file *file)
{
	module_put(file->private_data);
	return 0;
}

static char *path_of(const struct device *node, umode_t *mode)
{
	return kasprintf(GFP_KERNEL, "dri/%s", dev_name(node));
}

static void free_node(struct device *node)
{
	kfree(node);
}

static const struct file_operations node_fops = { .open = open_node, .release = close_node };
static const struct device_type node_type = { .name = "drm_minor" };
/* The cast is for kernels before 6.2, where the device is not const. */
static struct class drm_class = { .name = "drm", .devnode = (void *)path_of };

static void remove_node(struct device *node)
{
	if (!node)
		return;
	drivers[MINOR(node->devt)] = NULL;
	ida_free(&minors, MINOR(node->devt));
	device_unregister(node);
}

static struct device *add_node(struct device *parent, struct module *driver, const char *stem,
			       int first)
{
	int minor = ida_alloc_range(&minors, first, first + 63, GFP_KERNEL);
	struct device *node = minor < 0 ? NULL : kzalloc(sizeof(*node), GFP_KERNEL);

	if (!node)
		return NULL;
	node->class = &drm_class;
	node->type = &node_type;
	node->parent = parent;
	node->devt = MKDEV(DRM_MAJOR, minor);
	node->release = free_node;
	dev_set_name(node, "%s%d", stem, minor);
	if (device_register(node)) {
		put_device(node);
		return NULL;
	}
	drivers[minor] = driver;
	return node;
}

int sim_drm_add(struct sim_drm *drm, struct device *parent, struct module *driver, bool renders)
{
	drm->render = renders ? add_node(parent, driver, "renderD", FIRST_RENDER_MINOR) : NULL;
	drm->card = add_node(parent, driver, "card", 0);
	if (drm->card && (drm->render || !renders))
		return 0;
	sim_drm_remove(drm);
	return -ENOMEM;
}
EXPORT_SYMBOL(sim_drm_add);

void sim_drm_remove(struct sim_drm *drm)
{
	remove_node(drm->card);
	remove_node(drm->render);
	drm->card = drm->render = NULL;
}
EXPORT_SYMBOL(sim_drm_remove);

int sim_drm_init(void)
{
	return register_chrdev(DRM_MAJOR, "drm", &node_fops) ?: class_register(&drm_class);
}
