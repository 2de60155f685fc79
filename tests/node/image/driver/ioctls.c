// SPDX-License-Identifier: MIT
/*
 * NVIDIA's ioctls, as far as its NVML needs them. The numbers and layouts are those of SIM_VERSION:
 * see nv-ioctl.h, nv_escape.h and nvos.h in open-gpu-kernel-modules.
 */
#include <linux/string.h>
#include <linux/uaccess.h>

#include "sim.h"

enum {
	FREE_OBJECT = 0x29,
	CONTROL = 0x2a,
	ALLOCATE_OBJECT = 0x2b,
	LIST_CARDS = 200,
	CHECK_VERSION = 210,
};

/* The class of the object that stands for a GPU. Its descendants belong to that GPU. */
#define CLASS_DEVICE 0x80

static long check_version(void __user *argument)
{
	struct {
		u32 strictness, is_accepted;
		char version[64];
	} check;

	if (copy_from_user(&check, argument, sizeof(check)))
		return -EFAULT;
	check.is_accepted = !strncmp(check.version, SIM_VERSION, sizeof(check.version));
	snprintf(check.version, sizeof(check.version), SIM_VERSION);
	return copy_to_user(argument, &check, sizeof(check)) ? -EFAULT : 0;
}

struct card_entry {
	u32 is_valid, domain;
	u8 bus, slot, function, padding;
	u32 pci_id, gpu_id, irq;
	u64 address_ranges[4];
	u32 minor, unused[3];
};

static long list_cards(struct card_entry __user *entries, size_t size)
{
	unsigned int i;

	if (size < SIM_MAX_GPUS * sizeof(*entries))
		return -EINVAL;
	if (clear_user(entries, size))
		return -EFAULT;
	for (i = 0; i < SIM_MAX_GPUS; i++) {
		const struct sim_gpu *gpu = sim_gpu_at(i);
		struct card_entry entry = { .is_valid = 1, .pci_id = SIM_PCI_ID };

		if (!gpu)
			continue;
		entry.bus = gpu->bus;
		entry.gpu_id = sim_gpu_id(gpu);
		entry.minor = gpu->minor;
		if (copy_to_user(entries++, &entry, sizeof(entry)))
			return -EFAULT;
	}
	return 0;
}

/* The call has a short and a long form. They begin alike, and have their status in these words. */
#define SHORT_FORM_SIZE 32
#define SHORT_FORM_STATUS 7
#define LONG_FORM_STATUS 10

static long allocate_object(struct sim_client *client, u32 __user *argument, size_t size)
{
	static atomic_t last_handle = ATOMIC_INIT(0x51000000);
	bool is_short = size == SHORT_FORM_SIZE;
	u32 __user *status = argument + (is_short ? SHORT_FORM_STATUS : LONG_FORM_STATUS);
	struct {
		u32 root, parent, handle, class;
		u64 parameters;
	} call;
	struct sim_gpu *gpu;
	u32 index;

	if (copy_from_user(&call, argument, sizeof(call)))
		return -EFAULT;
	if (call.class == CLASS_DEVICE) {
		if (get_user(index, (u32 __user *)u64_to_user_ptr(call.parameters)))
			return -EFAULT;
		gpu = sim_gpu_at(index);
		if (!gpu)
			return put_user(STATUS_INVALID_ARGUMENT, status);
	} else {
		gpu = xa_load(&client->objects, call.parent);
	}
	if (!call.handle)
		call.handle = atomic_inc_return(&last_handle);
	if (xa_is_err(xa_store(&client->objects, call.handle, gpu, GFP_KERNEL)))
		return -ENOMEM;
	if (copy_to_user(argument, &call, sizeof(call)))
		return -EFAULT;
	return put_user(STATUS_OK, status);
}

static long free_object(struct sim_client *client, void __user *argument)
{
	struct {
		u32 root, parent, handle, status;
	} call;

	if (copy_from_user(&call, argument, sizeof(call)))
		return -EFAULT;
	xa_erase(&client->objects, call.handle);
	call.status = STATUS_OK;
	return copy_to_user(argument, &call, sizeof(call)) ? -EFAULT : 0;
}

static long control(struct sim_client *client, void __user *argument)
{
	struct {
		u32 root, object, command, flags;
		u64 data;
		u32 size, status;
	} call;

	if (copy_from_user(&call, argument, sizeof(call)))
		return -EFAULT;
	call.status = sim_control(client, call.object, call.command, u64_to_user_ptr(call.data),
				  call.size);
	return copy_to_user(argument, &call, sizeof(call)) ? -EFAULT : 0;
}

/* Any other call succeeds and leaves its data untouched. */
long sim_nvidia_ioctl(struct sim_client *client, unsigned int command, unsigned long argument)
{
	void __user *data = (void __user *)argument;

	switch (_IOC_NR(command)) {
	case CHECK_VERSION:
		return check_version(data);
	case LIST_CARDS:
		return list_cards(data, _IOC_SIZE(command));
	case ALLOCATE_OBJECT:
		return allocate_object(client, data, _IOC_SIZE(command));
	case FREE_OBJECT:
		return free_object(client, data);
	case CONTROL:
		return control(client, data);
	default:
		return 0;
	}
}
