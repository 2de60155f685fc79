// SPDX-License-Identifier: MIT
/* A stand-in for amdgpu: each card's DRM nodes, its compute partitions and two sysfs files. */
#include <linux/idr.h>
#include <linux/module.h>
#include <linux/platform_device.h>

#include "sim.h"

#define MAX_PARTITIONS 8

static unsigned int partitions = 1;
module_param(partitions, uint, 0444);
MODULE_PARM_DESC(partitions, "how many compute partitions each card has (1-8)");

struct partition {
	/* Nothing in sysfs leads from this device to its card. The first partition has none. */
	struct platform_device *platform;
	unsigned int platform_number;
	struct sim_drm nodes;
	struct sim_kfd_node *kfd;
};

/* The platform devices are numbered across all cards, as in amdgpu_xcp_drv.c. */
static DEFINE_IDA(platform_numbers);

static ssize_t unique_id_show(struct device *card, struct device_attribute *attribute, char *text)
{
	return sprintf(text, "%02x5d3c9a7b104f68\n", to_pci_dev(card)->bus->number);
}

static ssize_t product_name_show(struct device *card, struct device_attribute *attribute,
				 char *text)
{
	return sprintf(text, "Simulated AMD GPU\n");
}

static DEVICE_ATTR_RO(unique_id);
static DEVICE_ATTR_RO(product_name);
static struct attribute *attributes[] = {
	&dev_attr_unique_id.attr, &dev_attr_product_name.attr, NULL,
};
static const struct attribute_group files = { .attrs = attributes };

static int add_platform_device(struct partition *partition)
{
	int number = ida_alloc(&platform_numbers, GFP_KERNEL);
	struct platform_device *platform;
	char name[32];

	if (number < 0)
		return number;
	snprintf(name, sizeof(name), "amdgpu_xcp_%d", number);
	platform = platform_device_register_simple(name, PLATFORM_DEVID_NONE, NULL, 0);
	if (IS_ERR(platform)) {
		ida_free(&platform_numbers, number);
		return PTR_ERR(platform);
	}
	partition->platform = platform;
	partition->platform_number = number;
	return 0;
}

static int add_partition(struct partition *partition, struct pci_dev *card, unsigned int number)
{
	struct device *parent = &card->dev;
	int result;

	if (number > 0) {
		result = add_platform_device(partition);
		if (result)
			return result;
		parent = &partition->platform->dev;
	}
	result = sim_drm_add(&partition->nodes, parent, THIS_MODULE, true);
	if (result)
		return result;
	partition->kfd = sim_kfd_add(card, number, partition->nodes.render->devt);
	return partition->kfd ? 0 : -ENOMEM;
}

static void remove(struct pci_dev *card)
{
	struct partition *first = pci_get_drvdata(card), *partition;

	for (partition = first; partition < first + partitions; partition++) {
		sim_kfd_remove(partition->kfd);
		sim_drm_remove(&partition->nodes);
		if (partition->platform) {
			platform_device_unregister(partition->platform);
			ida_free(&platform_numbers, partition->platform_number);
		}
	}
}

static int probe(struct pci_dev *card, const struct pci_device_id *id)
{
	struct partition *all = devm_kcalloc(&card->dev, partitions, sizeof(*all), GFP_KERNEL);
	unsigned int i;
	int result;

	if (!all)
		return -ENOMEM;
	pci_set_drvdata(card, all);
	result = devm_device_add_group(&card->dev, &files);
	for (i = 0; i < partitions && !result; i++)
		result = add_partition(&all[i], card, i);
	if (result)
		remove(card);
	return result;
}

static const struct pci_device_id cards[] = { { PCI_DEVICE(PCI_VENDOR_ID_ATI, PCI_ANY_ID) }, {} };
static struct pci_driver amdgpu = {
	.name = "amdgpu", .id_table = cards, .probe = probe, .remove = remove,
};

static int __init amd_init(void)
{
	int result;

	if (partitions < 1 || partitions > MAX_PARTITIONS)
		return -EINVAL;
	result = sim_kfd_init();
	if (result)
		return result;
	result = pci_register_driver(&amdgpu);
	if (result)
		sim_kfd_exit();
	return result;
}

static void __exit amd_exit(void)
{
	pci_unregister_driver(&amdgpu);
	sim_kfd_exit();
}

module_init(amd_init);
module_exit(amd_exit);
MODULE_DESCRIPTION("Simulated AMD GPUs for gpu-gate's test node");
MODULE_LICENSE("Dual MIT/GPL");
