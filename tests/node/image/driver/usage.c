// SPDX-License-Identifier: MIT
/* What the GPUs are doing: their made-up load and memory, and the processes with a context. */
#include <linux/list.h>
#include <linux/module.h>
#include <linux/mutex.h>
#include <linux/pid.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/string.h>

#include "sim.h"

static void zero_usage(void)
{
	unsigned int i;

	for (i = 0; i < SIM_MAX_GPUS; i++) {
		struct sim_gpu *gpu = sim_gpu_at(i);

		if (gpu)
			gpu->load_percent = gpu->used_mib = 0;
	}
}

static int set_usage(const char *text, const struct kernel_param *param)
{
	unsigned int minor, load_percent, used_mib;
	struct sim_gpu *gpu;

	if (!*skip_spaces(text)) {
		zero_usage();
		return 0;
	}
	if (sscanf(text, "%u %u %u", &minor, &load_percent, &used_mib) != 3)
		return -EINVAL;
	if (load_percent > 100 || used_mib > SIM_TOTAL_MIB)
		return -ERANGE;
	gpu = sim_gpu_with(minor);
	if (!gpu)
		return -ENODEV;
	gpu->load_percent = load_percent;
	gpu->used_mib = used_mib;
	return 0;
}

static const struct kernel_param_ops usage_ops = { .set = set_usage };
module_param_cb(usage, &usage_ops, NULL, 0200);
MODULE_PARM_DESC(usage, "MINOR LOAD_PERCENT USED_MIB, or an empty line to zero every GPU's");

/* The private data of a GPU's open file, if it has any. */
struct context {
	struct list_head link;
	const struct sim_gpu *gpu;
	enum sim_context_kind kind;
	struct pid *process;
};

static LIST_HEAD(contexts);
static DEFINE_MUTEX(contexts_lock);

int sim_context_make(struct file *file, struct sim_gpu *gpu, enum sim_context_kind kind)
{
	struct context *context = kzalloc(sizeof(*context), GFP_KERNEL);

	if (!context)
		return -ENOMEM;
	if (cmpxchg(&file->private_data, NULL, context)) {
		kfree(context);
		return -EBUSY;
	}
	context->gpu = gpu;
	context->kind = kind;
	context->process = get_pid(task_tgid(current));
	mutex_lock(&contexts_lock);
	list_add_tail(&context->link, &contexts);
	mutex_unlock(&contexts_lock);
	return 0;
}

void sim_context_end(struct file *file)
{
	struct context *context = file->private_data;

	if (!context)
		return;
	mutex_lock(&contexts_lock);
	list_del(&context->link);
	mutex_unlock(&contexts_lock);
	put_pid(context->process);
	kfree(context);
}

/* The pids are those of the caller's namespace. A process outside it is left out. */
u32 sim_context_pids(const struct sim_gpu *gpu, enum sim_context_kind kind, u32 *pids)
{
	struct context *context;
	u32 count = 0;

	mutex_lock(&contexts_lock);
	list_for_each_entry(context, &contexts, link) {
		pid_t pid = pid_vnr(context->process);

		if (count == SIM_MAX_PROCESSES)
			break;
		if (context->gpu == gpu && context->kind == kind && pid)
			pids[count++] = pid;
	}
	mutex_unlock(&contexts_lock);
	return count;
}
