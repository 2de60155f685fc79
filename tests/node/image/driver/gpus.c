// SPDX-License-Identifier: MIT
/* /proc/driver/nvidia/gpus/<PCI address>/information, in the format of the real nv-procfs.c. */
#include <linux/module.h>
#include <linux/seq_file.h>
#include <linux/string.h>

#include "sim.h"

static unsigned int gpus = SIM_MAX_GPUS;
module_param(gpus, uint, 0444);
MODULE_PARM_DESC(gpus, "how many GPUs there are (0-8)");

/* Out of PCI order, so that code which takes an index for a minor fails its tests. */
static unsigned int minors[SIM_MAX_GPUS] = { 2, 3, 0, 1, 6, 7, 4, 5 };
module_param_array(minors, uint, NULL, 0444);
MODULE_PARM_DESC(minors, "each GPU's minor, in PCI order");

static char uuids[16] = "shown";
module_param_string(uuids, uuids, sizeof(uuids), 0644);
MODULE_PARM_DESC(uuids, "before a first open: shown, masked (question marks, as up to 580) or omitted (as from 590)");

static int lost = -1;
module_param(lost, int, 0644);
MODULE_PARM_DESC(lost, "the minor of a GPU that has fallen off the bus: it is listed, but does not open");

static struct proc_dir_entry *gpus_dir;

static struct card {
	const char *pci, *uuid;
	/* Set while the driver is bound to it. */
	struct pci_dev *device;
	/* The driver learns a UUID when it first starts the GPU, and then keeps it. */
	bool was_started;
} cards[SIM_MAX_GPUS] = {
	{ "0000:3b:00.0", "GPU-7c1e52a4-90d3-4b6f-8a17-3e5c0d9b2f60" },
	{ "0000:4c:00.0", "GPU-7c9b03e8-21af-45c2-b6d4-81f7a3c05e91" },
	{ "0000:5d:00.0", "GPU-1f48d6b0-7e35-4a98-9c02-d4b61e87a3f2" },
	{ "0000:86:00.0", "GPU-a3d07f19-c864-4e1b-a5f9-260b9d4c78e3" },
	{ "0000:9a:00.0", "GPU-52e6b8cd-0b97-43d5-8e60-f9a2471c3b04" },
	{ "0000:af:00.0", "GPU-e8157a36-4dc0-49fe-b13a-5c78e02f96d5" },
	{ "0000:c3:00.0", "GPU-09bc4e72-f518-4687-97cb-a03d6f51e246" },
	{ "0000:d8:00.0", "GPU-c6f2915b-8a4e-4c30-82e5-7b19c4a8d0f7" },
};

static struct card *card_with(unsigned int minor)
{
	unsigned int i;

	for (i = 0; i < SIM_MAX_GPUS; i++)
		if (cards[i].device && minors[i] == minor)
			return &cards[i];
	return NULL;
}

bool sim_gpu_exists(unsigned int minor)
{
	return card_with(minor);
}

int sim_gpu_open(unsigned int minor)
{
	struct card *card = card_with(minor);

	if (!card)
		return -ENODEV;
	if (minor == lost)
		return -EIO;
	card->was_started = true;
	return 0;
}

struct pci_dev *sim_gpu_at(unsigned int index)
{
	return cards[index].device;
}
EXPORT_SYMBOL(sim_gpu_at);

static int show_information(struct seq_file *out, void *unused)
{
	const struct card *card = out->private;
	unsigned int index = card - cards;

	seq_puts(out, "Model: \t\t Simulated GPU\n");
	seq_printf(out, "IRQ:   \t\t %u\n", 210 + index);
	if (card->was_started || sysfs_streq(uuids, "shown"))
		seq_printf(out, "GPU UUID: \t %s\n", card->uuid);
	else if (sysfs_streq(uuids, "masked"))
		/* Split so that no compiler reads a trigraph. */
		seq_printf(out, "GPU UUID: \t GPU-%s-%s-%s-%s-%s\n", "????????", "????", "????",
			   "????", "????????????");
	seq_puts(out, "Video BIOS: \t 92.00.45.00.03\n"
		      "Bus Type: \t PCIe\n"
		      "DMA Size: \t 47 bits\n"
		      "DMA Mask: \t 0x7fffffffffff\n");
	seq_printf(out, "Bus Location: \t %s\n", card->pci);
	seq_printf(out, "Device Minor: \t %u\n", minors[index]);
	seq_puts(out, "GPU Firmware: \t N/A\nGPU Excluded:\t No\n");
	return 0;
}

static int probe(struct pci_dev *device, const struct pci_device_id *id)
{
	struct card *card = cards;
	struct proc_dir_entry *dir;

	while (card < cards + gpus && strcmp(card->pci, pci_name(device)))
		card++;
	if (card == cards + gpus)
		return -ENODEV;
	dir = proc_mkdir(card->pci, gpus_dir);
	if (!dir || !proc_create_single_data("information", 0444, dir, show_information, card))
		return -ENOMEM;
	card->device = device;
	pci_set_drvdata(device, card);
	return 0;
}

static void remove(struct pci_dev *device)
{
	struct card *card = pci_get_drvdata(device);

	remove_proc_subtree(card->pci, gpus_dir);
	card->device = NULL;
	card->was_started = false;
}

static const struct pci_device_id ids[] = { { PCI_DEVICE(PCI_VENDOR_ID_NVIDIA, PCI_ANY_ID) }, {} };
static struct pci_driver pci_driver = { .name = "nvidia", .id_table = ids, .probe = probe, .remove = remove };

int sim_gpus_init(struct proc_dir_entry *driver)
{
	if (gpus > SIM_MAX_GPUS)
		return -EINVAL;
	gpus_dir = proc_mkdir("gpus", driver);
	return gpus_dir ? pci_register_driver(&pci_driver) : -ENOMEM;
}

void sim_gpus_exit(void)
{
	pci_unregister_driver(&pci_driver);
}
