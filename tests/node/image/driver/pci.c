// SPDX-License-Identifier: MIT
/*
 * The simulated board: cards that have a PCI header and nothing else, each on a bus of its own.
 * The kernel's PCI core finds them, so their sysfs files and their bind events are the real thing.
 */
#include <linux/module.h>

#include "sim.h"

#define NVIDIA(bus) { bus, PCI_VENDOR_ID_NVIDIA, PCI_CLASS_DISPLAY_3D }
#define AMD(bus) { bus, PCI_VENDOR_ID_ATI, PCI_CLASS_DISPLAY_OTHER }
#define BMC_BUS 0x03

static const struct slot {
	u8 bus;
	u16 vendor, class;
} slots[] = {
	{ BMC_BUS, SIM_VENDOR_ASPEED, PCI_CLASS_DISPLAY_OTHER },
	NVIDIA(0x3b), NVIDIA(0x4c), NVIDIA(0x5d), NVIDIA(0x86),
	NVIDIA(0x9a), NVIDIA(0xaf), NVIDIA(0xc3), NVIDIA(0xd8),
	AMD(0xe1), AMD(0xe2),
};

static int read_config(struct pci_bus *bus, unsigned int devfn, int where, int size, u32 *value)
{
	const struct slot *slot = slots;
	u32 word = 0;

	while (slot->bus != bus->number)
		slot++;
	if (devfn)
		word = ~0U;
	else if (where / 4 == PCI_VENDOR_ID / 4)
		word = slot->vendor | 0xfff0U << 16;
	else if (where / 4 == PCI_CLASS_REVISION / 4)
		word = slot->class << 16;
	*value = word >> where % 4 * 8 & GENMASK(size * 8 - 1, 0);
	return PCIBIOS_SUCCESSFUL;
}

static int write_config(struct pci_bus *bus, unsigned int devfn, int where, int size, u32 value)
{
	return PCIBIOS_SUCCESSFUL;
}

static struct pci_ops config_ops = { .read = read_config, .write = write_config };
static struct sim_drm bmc_display;

#ifdef CONFIG_X86
static struct pci_bus *scan_bus(u8 number)
{
	static struct pci_sysdata domain = { .node = NUMA_NO_NODE };

	return pci_scan_bus(number, &config_ops, &domain);
}
#else
/* Here pci_scan_bus() would put each bus in a domain of its own. */
static struct pci_bus *scan_bus(u8 number)
{
	struct pci_host_bridge *bridge = pci_alloc_host_bridge(0);

	if (!bridge)
		return NULL;
	bridge->domain_nr = 0;
	bridge->busnr = number;
	bridge->ops = &config_ops;
	return pci_scan_root_bus_bridge(bridge) ? NULL : bridge->bus;
}
#endif

static int __init board_init(void)
{
	const struct slot *slot;
	int result = sim_drm_init();

	if (result)
		return result;
	/* The buses point into this module from here on, so it must neither fail nor go. */
	__module_get(THIS_MODULE);
	for (slot = slots; slot < slots + ARRAY_SIZE(slots); slot++) {
		struct pci_bus *bus = scan_bus(slot->bus);

		if (WARN_ON(!bus))
			continue;
		pci_bus_add_devices(bus);
		if (slot->bus == BMC_BUS)
			WARN_ON(sim_drm_add(&bmc_display, &pci_get_slot(bus, 0)->dev, THIS_MODULE,
					    false));
	}
	return 0;
}

module_init(board_init);
MODULE_DESCRIPTION("Simulated PCI cards and DRM nodes for gpu-gate's test node");
MODULE_LICENSE("Dual MIT/GPL");
