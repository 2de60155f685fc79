// SPDX-License-Identifier: MIT
/* A stand-in for amdgpu: each card's DRM nodes and two of its sysfs files. There is no /dev/kfd. */
#include <linux/module.h>

#include "sim.h"

static ssize_t unique_id_show(struct device *card, struct device_attribute *attribute, char *text)
{
	return sprintf(text, "%02x5d3c9a7b104f68\n", to_pci_dev(card)->bus->number);
}

static ssize_t product_name_show(struct device *card, struct device_attribute *attribute, char *text)
{
	return sprintf(text, "Simulated AMD GPU\n");
}

static DEVICE_ATTR_RO(unique_id);
static DEVICE_ATTR_RO(product_name);
static struct attribute *attributes[] = { &dev_attr_unique_id.attr, &dev_attr_product_name.attr, NULL };
static const struct attribute_group files = { .attrs = attributes };

static int probe(struct pci_dev *card, const struct pci_device_id *id)
{
	struct sim_drm *nodes = devm_kzalloc(&card->dev, sizeof(*nodes), GFP_KERNEL);

	if (!nodes)
		return -ENOMEM;
	pci_set_drvdata(card, nodes);
	return devm_device_add_group(&card->dev, &files) ?: sim_drm_add(nodes, &card->dev, THIS_MODULE, true);
}

static void remove(struct pci_dev *card)
{
	sim_drm_remove(pci_get_drvdata(card));
}

static const struct pci_device_id cards[] = { { PCI_DEVICE(PCI_VENDOR_ID_ATI, PCI_ANY_ID) }, {} };
static struct pci_driver amdgpu = { .name = "amdgpu", .id_table = cards, .probe = probe, .remove = remove };

module_pci_driver(amdgpu);
MODULE_DESCRIPTION("Simulated AMD GPUs for gpu-gate's test node");
MODULE_LICENSE("Dual MIT/GPL");
