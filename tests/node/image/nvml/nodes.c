/* Opens device nodes. The driver makes none, so the first privileged user of NVML does. */
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "nvml.h"

#define NVIDIA_MAJOR 195
#define CONTROL_MINOR 255

bool scan(const char *path, const char *format, ...)
{
	FILE *file = fopen(path, "re");
	char line[256];
	bool found = false;

	while (file && !found && fgets(line, sizeof(line), file)) {
		va_list fields;

		va_start(fields, format);
		found = vsscanf(line, format, fields) > 0;
		va_end(fields);
	}
	if (file)
		fclose(file);
	return found;
}

static int open_node(const char *path, dev_t number, mode_t mode, int flags)
{
	/* The chmod undoes the umask. */
	if (access(path, F_OK) < 0 && mknod(path, S_IFCHR | mode, number) == 0)
		chmod(path, mode);
	return open(path, flags | O_CLOEXEC);
}

int open_control(void)
{
	return open_node("/dev/nvidiactl", makedev(NVIDIA_MAJOR, CONTROL_MINOR), 0666, O_RDWR);
}

int open_gpu(unsigned int minor)
{
	char path[64];

	snprintf(path, sizeof(path), "/dev/nvidia%u", minor);
	return open_node(path, makedev(NVIDIA_MAJOR, minor), 0666, O_RDWR);
}

static unsigned int capabilities_major(void)
{
	FILE *devices = fopen("/proc/devices", "re");
	unsigned int major, found = 0;
	char line[256], name[64];

	while (devices && fgets(line, sizeof(line), devices))
		if (sscanf(line, "%u %63s", &major, name) == 2 && !strcmp(name, "nvidia-caps"))
			found = major;
	if (devices)
		fclose(devices);
	return found;
}

static bool can_open_capability(const char *description)
{
	unsigned int minor;
	char path[64];
	int fd;

	if (!scan(description, "DeviceFileMinor: %u", &minor))
		return false;
	if (mkdir("/dev/nvidia-caps", 0755) == 0)
		chmod("/dev/nvidia-caps", 0755);
	snprintf(path, sizeof(path), "/dev/nvidia-caps/nvidia-cap%u", minor);
	fd = open_node(path, makedev(capabilities_major(), minor), 0444, O_RDONLY);
	if (fd < 0)
		return false;
	close(fd);
	return true;
}

#define INSTANCE_DIR "/proc/driver/nvidia/capabilities/gpu%u/mig/gi%u"

bool can_open_slice(const struct device *slice)
{
	char gi[128], ci[128];

	snprintf(gi, sizeof(gi), INSTANCE_DIR "/access", slice->minor, slice->gi);
	snprintf(ci, sizeof(ci), INSTANCE_DIR "/ci%u/access", slice->minor, slice->gi, slice->ci);
	return can_open_capability(gi) && can_open_capability(ci);
}
