// SPDX-License-Identifier: MIT
/*
 * The "controls": the questions that NVIDIA's NVML asks through one of the ioctls. Each has a
 * number and a block of 32-bit words, which carries the question in and the answer out. The headers
 * in open-gpu-kernel-modules' src/common/sdk/nvidia/inc/ctrl name the words, except where noted.
 */
#include <linux/bitops.h>
#include <linux/slab.h>
#include <linux/string.h>
#include <linux/uaccess.h>
#include <linux/uuid.h>

#include "sim.h"

#define ID_LIST_LENGTH 32
#define ALL_GPUS 0xffff
#define NO_GPU 0xffffffff
/* Hopper's. A process has a context of a kind if it has an object of that kind's class. */
#define ARCHITECTURE 0x180
#define CLASS_COMPUTE 0xcbc0
#define CLASS_GRAPHICS 0xcb97

struct question {
	struct sim_client *client;
	const struct sim_gpu *gpu;
	u32 *words;
};

static void list_ids(u32 *ids, unsigned long wanted)
{
	unsigned int i;

	memset32(ids, NO_GPU, ID_LIST_LENGTH);
	for_each_set_bit(i, &wanted, SIM_MAX_GPUS) {
		const struct sim_gpu *gpu = sim_gpu_at(i);

		if (gpu)
			*ids++ = sim_gpu_id(gpu);
	}
}

/* A bit for each GPU that a list of ids names. */
static unsigned long named_by(const u32 *ids)
{
	unsigned long named = 0;
	unsigned int i, j;

	for (i = 0; i < ID_LIST_LENGTH && ids[i] != NO_GPU; i++)
		for (j = 0; j < SIM_MAX_GPUS; j++) {
			const struct sim_gpu *gpu = sim_gpu_at(j);

			if (gpu && (ids[i] == ALL_GPUS || ids[i] == sim_gpu_id(gpu)))
				named |= BIT(j);
		}
	return named;
}

/* The second list is of the excluded GPUs. */
static void probed_ids(struct question *q)
{
	list_ids(q->words, ~0UL);
	list_ids(q->words + ID_LIST_LENGTH, 0);
}

static void attached_ids(struct question *q)
{
	list_ids(q->words, q->client->attached);
}

static void attach_ids(struct question *q)
{
	q->client->attached |= named_by(q->words);
}

static void detach_ids(struct question *q)
{
	q->client->attached &= ~named_by(q->words);
}

static void attach_id(struct question *q)
{
	q->client->attached |= BIT(q->gpu->index);
}

/* The caller passes this number back when it allocates the GPU's object. */
static void device_instance(struct question *q)
{
	q->words[2] = q->gpu->index;
}

/* The domain, and then the bus and slot as two halves. */
static void pci_address(struct question *q)
{
	q->words[1] = 0;
	q->words[2] = q->gpu->bus;
}

/* The caller gives the size of three buffers, and then their addresses. */
static void driver_version(struct question *q)
{
	const u64 *buffers = (u64 *)&q->words[2];
	unsigned int i;

	for (i = 0; i < 3 && q->words[0] >= sizeof(SIM_VERSION); i++)
		if (copy_to_user(u64_to_user_ptr(buffers[i]), SIM_VERSION, sizeof(SIM_VERSION)))
			break;
	q->words[0] = sizeof(SIM_VERSION);
}

/* Returns the length. */
static u32 write_uuid(const struct sim_gpu *gpu, u32 flags, void *out)
{
	bool is_binary = flags & 2;

	if (!is_binary)
		return sprintf(out, "%s", gpu->uuid) + 1;
	return uuid_parse(gpu->uuid + strlen("GPU-"), out) ? 0 : UUID_SIZE;
}

static void uuid_by_id(struct question *q)
{
	q->words[66] = write_uuid(q->gpu, q->words[1], &q->words[2]);
}

static void uuid_by_object(struct question *q)
{
	q->words[2] = write_uuid(q->gpu, q->words[1], &q->words[3]);
}

static void model(struct question *q)
{
	sprintf((char *)&q->words[1], SIM_MODEL);
}

static void subdevice_count(struct question *q)
{
	q->words[0] = 1;
}

static void architecture(struct question *q)
{
	q->words[0] = ARCHITECTURE;
}

static void pci_ids(struct question *q)
{
	q->words[0] = SIM_PCI_ID;
	q->words[1] = SIM_PCI_SUBSYSTEM_ID;
}

/* Zero means on. */
static void persistence(struct question *q)
{
	q->words[0] = !sim_persistence;
}

static void classes(struct question *q)
{
	q->words[0] = 2;
	q->words[1] = CLASS_COMPUTE;
	q->words[2] = CLASS_GRAPHICS;
}

/* A count, and then pairs of a figure's number and its value in KiB. */
static void memory(struct question *q)
{
	enum { TOTAL = 0x08, USABLE = 0x09, FREE = 0x16, MOST_PAIRS = 55 };
	u32 *pair = &q->words[1];
	unsigned int i;

	for (i = 0; i < q->words[0] && i < MOST_PAIRS; i++, pair += 2) {
		if (pair[0] == TOTAL || pair[0] == USABLE)
			pair[1] = SIM_TOTAL_MIB * 1024;
		else if (pair[0] == FREE)
			pair[1] = (SIM_TOTAL_MIB - q->gpu->used_mib) * 1024;
		else
			pair[1] = 0;
	}
}

/* In no header. NVML reports a load only if these words have bits set. */
static void load_capabilities(struct question *q)
{
	q->words[0] = q->words[1] = ~0U;
}

/* In no header. NVML reports this word as the GPU's load. */
static void load(struct question *q)
{
	q->words[2] = q->gpu->load_percent;
}

static void pids(struct question *q)
{
	u32 class = q->words[1], *count = &q->words[2], *list = &q->words[3];

	if (class == CLASS_COMPUTE)
		*count = sim_context_pids(q->gpu, SIM_COMPUTE, list);
	else if (class == CLASS_GRAPHICS)
		*count = sim_context_pids(q->gpu, SIM_GRAPHICS, list);
	else
		*count = 0;
}

/* A count, and then an entry for each pid. Its memory stays zero, and it is in no MIG instance. */
static void pid_details(struct question *q)
{
	enum { ENTRY_WORDS = 18, COMPUTE_INSTANCE = 16, GPU_INSTANCE = 17, MOST_ENTRIES = 200 };
	u32 *entry = &q->words[2];
	unsigned int i;

	for (i = 0; i < q->words[0] && i < MOST_ENTRIES; i++, entry += ENTRY_WORDS)
		entry[COMPUTE_INSTANCE] = entry[GPU_INSTANCE] = ~0U;
}

static const struct control {
	u32 command;
	/* In bytes. A control with an answer is refused at any other size. */
	u32 size;
	/* Which GPU it is about: none, the one whose id is the first word, or the object's. */
	enum { DRIVER, BY_ID, BY_OBJECT } subject;
	/* If there is none, the control succeeds, and the zeros that NVML sent are its answer. */
	void (*answer)(struct question *q);
} controls[] = {
	{ 0x101, 40, DRIVER, driver_version },
	{ 0x201, 128, DRIVER, attached_ids },
	{ 0x202, 40, BY_ID, device_instance },
	{ 0x205, 32, BY_ID, device_instance },
	{ 0x214, 256, DRIVER, probed_ids },
	{ 0x215, 132, DRIVER, attach_ids },
	{ 0x216, 128, DRIVER, detach_ids },
	{ 0x21b, 12, BY_ID, pci_address },
	{ 0x275, 268, BY_ID, uuid_by_id },
	{ 0x279, 0, DRIVER }, /* whether a GPU is being drained */
	{ 0x289, 4, BY_ID, attach_id },
	{ 0x290, 0, DRIVER }, /* waits for attach_id */
	{ 0x800280, 4, BY_OBJECT, subdevice_count },
	{ 0x800288, 4, BY_OBJECT, persistence },
	{ 0x800289, 0, BY_OBJECT }, /* the kind of virtualization */
	{ 0x80028e, 0, BY_OBJECT }, /* whether it can host virtual GPUs */
	{ 0x800292, 700, BY_OBJECT, classes },
	{ 0x800294, 0, BY_OBJECT }, /* the brand */
	{ 0x20800102, 0, BY_OBJECT }, /* features, of which MIG is one */
	{ 0x20800110, 132, BY_OBJECT, model },
	{ 0x2080014a, 268, BY_OBJECT, uuid_by_object },
	{ 0x2080018d, 3812, BY_OBJECT, pids },
	{ 0x2080018e, 14408, BY_OBJECT, pid_details },
	{ 0x20800406, 0, BY_OBJECT }, /* the GPU's clock */
	{ 0x20801303, 444, BY_OBJECT, memory },
	{ 0x20801701, 16, BY_OBJECT, architecture },
	{ 0x20801801, 16, BY_OBJECT, pci_ids },
	{ 0x20809009, 8, BY_OBJECT, load_capabilities },
	{ 0x20809064, 0, BY_OBJECT }, /* in no header; asked before the load */
	{ 0x2080a097, 1168, BY_OBJECT, load },
};

static const struct control *control_with(u32 command)
{
	unsigned int i;

	for (i = 0; i < ARRAY_SIZE(controls); i++)
		if (controls[i].command == command)
			return &controls[i];
	return NULL;
}

static const struct sim_gpu *gpu_with_id(u32 id)
{
	unsigned int i;

	for (i = 0; i < SIM_MAX_GPUS; i++) {
		const struct sim_gpu *gpu = sim_gpu_at(i);

		if (gpu && sim_gpu_id(gpu) == id)
			return gpu;
	}
	return NULL;
}

static enum sim_status answer(const struct control *control, struct question *q, void __user *data)
{
	if (control->subject == BY_ID) {
		q->gpu = gpu_with_id(q->words[0]);
		if (!q->gpu)
			return STATUS_INVALID_ARGUMENT;
	}
	control->answer(q);
	return copy_to_user(data, q->words, control->size) ? STATUS_INVALID_ARGUMENT : STATUS_OK;
}

/* nvidia-smi prints N/A for whatever needs a control that is not in the table. */
enum sim_status sim_control(struct sim_client *client, u32 object, u32 command,
			    void __user *data, u32 size)
{
	const struct control *control = control_with(command);
	struct question q = { .client = client };
	enum sim_status status;

	if (!control)
		return STATUS_NOT_SUPPORTED;
	if (control->subject == BY_OBJECT) {
		q.gpu = xa_load(&client->objects, object);
		if (!q.gpu)
			return STATUS_INVALID_ARGUMENT;
		if (sim_gpu_is_lost(q.gpu))
			return STATUS_GPU_IS_LOST;
	}
	if (!control->answer)
		return STATUS_OK;
	if (size != control->size)
		return STATUS_INVALID_ARGUMENT;
	q.words = memdup_user(data, size);
	if (IS_ERR(q.words))
		return STATUS_INVALID_ARGUMENT;
	status = answer(control, &q, data);
	kfree(q.words);
	return status;
}
