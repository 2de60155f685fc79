// SPDX-License-Identifier: MIT
/*
 * /sys/class/kfd/kfd/topology/nodes/N/properties, with a few of the lines that Linux's
 * kfd_topology.c prints. Node 0 is the CPU, and the others are partitions. There is no /dev/kfd.
 */
#include <linux/device_cgroup.h>
#include <linux/idr.h>
#include <linux/slab.h>

#include "sim.h"

struct sim_kfd_node {
	struct kobject *dir;
	struct kobj_attribute properties;
	unsigned int number;
	/* These are zero for the CPU. */
	unsigned int vendor, device, location, domain;
	dev_t render;
};

static struct class kfd_class = { .name = "kfd" };
static struct device *kfd;
static struct kobject *topology, *nodes;
static struct sim_kfd_node *cpu;
static DEFINE_IDA(numbers);

static bool may_use(dev_t render)
{
	return !devcgroup_check_permission(DEVCG_DEV_CHAR, MAJOR(render), MINOR(render),
					   DEVCG_ACC_READ | DEVCG_ACC_WRITE);
}

/* The file opens for anyone, but a read fails if the device filter refuses the render node. */
static ssize_t show_properties(struct kobject *dir, struct kobj_attribute *file, char *text)
{
	const struct sim_kfd_node *node = container_of(file, struct sim_kfd_node, properties);

	if (node->render && !may_use(node->render))
		return -EPERM;
	return sprintf(text,
		       "cpu_cores_count %u\nsimd_count %u\nvendor_id %u\ndevice_id %u\n"
		       "location_id %u\ndomain %u\ndrm_render_minor %u\n",
		       node->render ? 0 : 16, node->render ? 152 : 0, node->vendor, node->device,
		       node->location, node->domain, MINOR(node->render));
}

void sim_kfd_remove(struct sim_kfd_node *node)
{
	if (!node)
		return;
	kobject_del(node->dir);
	kobject_put(node->dir);
	ida_free(&numbers, node->number);
	kfree(node);
}

static struct sim_kfd_node *add_node(const struct sim_kfd_node *values)
{
	struct sim_kfd_node *node = kmemdup(values, sizeof(*node), GFP_KERNEL);
	int number = node ? ida_alloc(&numbers, GFP_KERNEL) : -ENOMEM;
	char name[16];

	if (number < 0) {
		kfree(node);
		return NULL;
	}
	node->number = number;
	node->properties = (struct kobj_attribute)__ATTR(properties, 0444, show_properties, NULL);
	snprintf(name, sizeof(name), "%d", number);
	node->dir = kobject_create_and_add(name, nodes);
	if (!node->dir || sysfs_create_file(node->dir, &node->properties.attr)) {
		sim_kfd_remove(node);
		return NULL;
	}
	return node;
}

/* The partition's number takes the place of the PCI function's in the location. */
struct sim_kfd_node *sim_kfd_add(struct pci_dev *card, unsigned int partition, dev_t render)
{
	const struct sim_kfd_node values = {
		.vendor = card->vendor,
		.device = card->device,
		.location = pci_dev_id(card) | partition,
		.domain = pci_domain_nr(card->bus),
		.render = render,
	};

	return add_node(&values);
}

void sim_kfd_exit(void)
{
	sim_kfd_remove(cpu);
	kobject_put(nodes);
	kobject_put(topology);
	if (!IS_ERR(kfd))
		device_unregister(kfd);
	class_unregister(&kfd_class);
}

int sim_kfd_init(void)
{
	const struct sim_kfd_node cpu_values = {};
	int result = class_register(&kfd_class);

	if (result)
		return result;
	kfd = device_create(&kfd_class, NULL, 0, NULL, "kfd");
	if (!IS_ERR(kfd))
		topology = kobject_create_and_add("topology", &kfd->kobj);
	if (topology)
		nodes = kobject_create_and_add("nodes", topology);
	if (nodes)
		cpu = add_node(&cpu_values);
	if (cpu)
		return 0;
	sim_kfd_exit();
	return -ENOMEM;
}
