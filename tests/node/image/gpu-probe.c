/* Reports which devices this process can open. Static, so that it runs in an empty container. */
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "driver/private.h"

#define NO_CONTEXT (-1)

static char *all_gpus[] = {
	"/dev/nvidia0", "/dev/nvidia1", "/dev/nvidia2", "/dev/nvidia3",
	"/dev/nvidia4", "/dev/nvidia5", "/dev/nvidia6", "/dev/nvidia7",
};

/* Returns 0 or the errno. Read-only, because MIG's capability nodes are not writable. */
static int try_open(const char *path)
{
	int fd = open(path, O_RDONLY);

	if (fd < 0)
		return errno;
	close(fd);
	return 0;
}

static int probe(char **paths, int count, bool each)
{
	int opened = 0;

	for (int i = 0; i < count; i++) {
		int error = try_open(paths[i]);

		if (error && (each || error != EPERM))
			printf("%s: errno %d (%s)\n", paths[i], error, strerror(error));
		else if (each)
			printf("%s: open\n", paths[i]);
		if (!error)
			paths[opened++] = paths[i];
	}
	printf("opened %d of %d%s", opened, count, opened ? ":" : "");
	for (int i = 0; i < opened; i++)
		printf(" %s", paths[i]);
	printf("\n");
	return 0;
}

static int loop(const char *path, const char *limit)
{
	const char *stop_file = limit[0] == '/' ? limit : NULL;
	unsigned long times = strtoul(limit, NULL, 10), allowed = 0, refused = 0, other = 0;

	printf("looping\n");
	fflush(stdout);
	for (unsigned long i = 0; stop_file || i < times; i++) {
		if (stop_file && i % 1024 == 0 && access(stop_file, F_OK) == 0)
			break;
		switch (try_open(path)) {
		case 0: allowed++; break;
		case EPERM: refused++; break;
		default: other++;
		}
	}
	printf("allowed=%lu eperm=%lu other=%lu\n", allowed, refused, other);
	return 0;
}

/* Keeps every path open, with a context of this kind on the first. */
static int hold(char **paths, int count, int context)
{
	for (int i = 0; i < count; i++) {
		bool needs_context = i == 0 && context != NO_CONTEXT;
		int fd = open(paths[i], O_RDONLY);

		if (fd < 0 || (needs_context && ioctl(fd, SIM_MAKE_CONTEXT, (long)context) < 0)) {
			perror(paths[i]);
			return 1;
		}
	}
	printf("holding %s as pid %d\n", paths[0], getpid());
	fflush(stdout);
	for (;;)
		pause();
}

int main(int argc, char **argv)
{
	bool summary = argc > 1 && !strcmp(argv[1], "--summary");
	int first = summary ? 2 : 1;

	if (argc == 4 && !strcmp(argv[1], "--loop"))
		return loop(argv[2], argv[3]);
	if (argc >= 3 && !strcmp(argv[1], "--hold"))
		return hold(argv + 2, argc - 2, NO_CONTEXT);
	if (argc >= 3 && !strcmp(argv[1], "--compute"))
		return hold(argv + 2, argc - 2, SIM_COMPUTE);
	if (argc >= 3 && !strcmp(argv[1], "--graphics"))
		return hold(argv + 2, argc - 2, SIM_GRAPHICS);
	if (argc == first)
		return probe(all_gpus, sizeof(all_gpus) / sizeof(*all_gpus), !summary);
	if (argv[first][0] != '-')
		return probe(argv + first, argc - first, !summary);
	fputs("usage: gpu-probe [--summary] [PATH...]\n"
	      "       gpu-probe --loop PATH (TIMES | /STOP-FILE)\n"
	      "       gpu-probe (--hold | --compute | --graphics) PATH...\n", stderr);
	return 2;
}
