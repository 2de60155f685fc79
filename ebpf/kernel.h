// SPDX-License-Identifier: MIT OR Apache-2.0
//
// The few kernel types and helpers that the filter uses. Field offsets are resolved against the
// running kernel's BTF at load time, so the object needs no headers and fits every 64-bit
// architecture.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
#define RELOCATED __attribute__((preserve_access_index))

struct kernfs_node {
	const char *name;
	u64 id;
} RELOCATED;

struct cgroup_subsys_state {
	struct cgroup_subsys_state *parent;
} RELOCATED;

struct cgroup {
	struct cgroup_subsys_state self; // always first, so a parent's `self` is the parent
	int level;
	struct kernfs_node *kn;
	struct cgroup *ancestors[0]; // Linux 6.1 and later
} RELOCATED;

struct css_set {
	struct cgroup *dfl_cgrp;
} RELOCATED;

struct task_struct {
	int tgid;
	char comm[16];
	struct css_set *cgroups;
} RELOCATED;

struct bpf_cgroup_dev_ctx {
	u32 access_type; // the access in the upper half, the device type in the lower
	u32 major;
	u32 minor;
};

enum { DEVICE_CHAR = 2, ACCESS_MKNOD = 1 };
enum { MAP_HASH = 1, MAP_ARRAY = 2, MAP_LRU_HASH = 9, MAP_LPM_TRIE = 11, MAP_RINGBUF = 27 };
enum { NO_PREALLOC = 1 };

static void *(*const map_lookup)(void *map, const void *key) = (void *)1;
static long (*const map_update)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static u64 (*const current_uid_gid)(void) = (void *)15;
static struct task_struct *(*const current_task)(void) = (void *)35;
static long (*const read_kernel)(void *to, u32 size, const void *from) = (void *)113;
static long (*const read_kernel_str)(void *to, u32 size, const void *from) = (void *)115;
static u64 (*const boot_ns)(void) = (void *)125;
static void *(*const ring_reserve)(void *ring, u64 size, u64 flags) = (void *)131;
static void (*const ring_submit)(void *record, u64 flags) = (void *)132;

// Copies one kernel field. Non-zero means that it failed.
#define READ(to, field) read_kernel(&(to), sizeof(to), &(field))
#define FIELD_EXISTS(field) __builtin_preserve_field_info(field, 2)

#define MAP(name, kind, key_type, value_type, entries, flags) \
	struct {                                              \
		int (*type)[kind];                            \
		int (*key_size)[sizeof(key_type)];            \
		int (*value_size)[sizeof(value_type)];        \
		int (*max_entries)[entries];                  \
		int (*map_flags)[flags];                      \
	} name SECTION(".maps")
