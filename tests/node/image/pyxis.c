/*
 * A stand-in for pyxis. Like the real one, it moves a task into a container's file system before
 * Slurm runs the TaskProlog. Its "image" is the host's tree without gpu-gate's files.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <sched.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mount.h>

#include <slurm/spank.h>

SPANK_PLUGIN(pyxis, 1)

static const char *const not_in_image[] = {
	"/usr/libexec/gpu-gate", "/etc/gpu-gate", "/run/gpu-gate", "/var/lib/gpu-gate",
};

static bool has_image;

static int take_image(int value, const char *image, int remote)
{
	(void)value, (void)image, (void)remote;
	has_image = true;
	return 0;
}

struct spank_option spank_options[] = {
	{ "container-image", "IMAGE", "run the tasks in a container", 1, 0, take_image },
	SPANK_OPTIONS_TABLE_END
};

int slurm_spank_task_init_privileged(spank_t spank, int count, char **arguments)
{
	(void)spank, (void)count, (void)arguments;
	if (!has_image)
		return 0;
	if (unshare(CLONE_NEWNS) || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL))
		return -1;
	for (size_t i = 0; i < sizeof(not_in_image) / sizeof(*not_in_image); i++) {
		if (mount("image", not_in_image[i], "tmpfs", MS_RDONLY, NULL) && errno != ENOENT)
			return -1;
	}
	return 0;
}
