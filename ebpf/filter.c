// SPDX-License-Identifier: MIT OR Apache-2.0
//
// The device filter. It runs on every permission check of a device node on the host.
// src/policy/verdict.rs is the same decision in Rust, and src/filter/layout.rs mirrors these types.

#include "kernel.h"

enum { DENY, ALLOW };
// The caller is refused this GPU, and has a right to another.
enum { DENY_HOLDER = 2 };

enum { NVIDIA_MAJOR = 195, LAST_GPU_MINOR = 247, MODESET_MINOR = 254, DRM_MAJOR = 226 };
enum { FIRST_MIG_CAP = 3, LAST_MIG_CAP = 4322 };

// Rights are numbered as in src/policy/rights.rs.
enum { WHOLE_GPU_RIGHTS = 256, CAP_RIGHTS = 1024, RIGHT_WORDS = 84 };
enum { ANY_AMD_GPU = 253, ANY_NVIDIA_GPU = MODESET_MINOR };

enum { FIRST_GREETER_UID = 60578, LAST_GREETER_UID = 60705 };

enum { MAX_DEPTH = 8, PATH_BYTES = 196, NAME_BYTES = 128, MAX_CLIMB = 4096 };
enum { REPORTS_PER_SECOND = 200 };

#define GOLDEN_RATIO 0x9e3779b97f4a7c15

struct settings {
	u32 audit;
	u32 first_regular_uid;
	u32 allows_greeters;
	u32 caps_major; // 0 while the driver is not loaded
	u32 depth;      // of the deepest cgroup rule; no more of a path needs to be read
};

// On its way to a rule, a trie compares the key from its start at every branch. Jobs' paths differ
// only at their ends, so a hash goes first, and the branches fall within it. The hash decides nothing:
// the path is compared too.
struct path_key {
	u32 bits;
	u16 names; // how many whole names the rule has; one that ends in * is not whole
	u16 hash;  // of those names
	char path[PATH_BYTES]; // each name ends with a NUL, so that `job_1` is no prefix of `job_12`
};

// What a cgroup rule does.
enum {
	DECIDES,      // Its rights decide alone.
	ONLY_EXEMPTS, // It lets exempt_uid in, though not below its cgroup, and does nothing else.
	AS_OWNER,     // Every caller has what exempt_uid has, as far as the rule's rights go.
};

struct cgroup_rule {
	u64 bound_id;  // if set, the rights hold only for the cgroup with this id...
	u32 bound_top; // ...which is this component of the path
	u32 exempts;   // if set, root and exempt_uid may open everything
	u32 exempt_uid;
	u32 effect;
	u64 rights[RIGHT_WORDS];
};

struct device_key {
	u32 major, minor;
};

// Always matched whole. Its map is a trie because listing a hash visits every empty bucket, and each
// hook lists the maps.
struct uid_key {
	u32 bits;
	u32 uid, right;
};

struct subuid_key {
	u32 bits;
	u8 uid[4]; // big-endian
};

struct allowance {
	u64 second, reports;
};

struct denial {
	u32 uid, pid, major, minor;
	u32 audit;
	char program[16];
	u32 cgroup_bytes;
	char cgroup[PATH_BYTES];
};

MAP(settings, MAP_ARRAY, u32, struct settings, 1, 0);
MAP(cgroups, MAP_LPM_TRIE, struct path_key, struct cgroup_rule, 32768, NO_PREALLOC);
MAP(devices, MAP_HASH, struct device_key, u32, 8192, NO_PREALLOC); // the right to its whole GPU
MAP(uids, MAP_LPM_TRIE, struct uid_key, u64, 131072, NO_PREALLOC); // the deadline
MAP(subuids, MAP_LPM_TRIE, struct subuid_key, u32, 131072, NO_PREALLOC); // the owner
MAP(denied, MAP_ARRAY, u32, u64, 2, 0); // refusals of those who hold no GPU, and of holders
MAP(allowances, MAP_LRU_HASH, u32, struct allowance, 1024, 0);

struct {
	int (*type)[MAP_RINGBUF];
	int (*max_entries)[1 << 18]; // a multiple of every page size in use
} denials SECTION(".maps");

// This program can be preempted, and another caller can then run on the same CPU. So its working
// data lives on the stack and never in a per-CPU map.
struct caller {
	struct path_key key;
	char end_of_cut_name;
	struct cgroup *top[MAX_DEPTH]; // its cgroup's ancestors, from just below the root
	u16 hashes[MAX_DEPTH];         // of the path down to each of those
	// The stack has only 512 bytes, so whatever a helper needs for a moment shares this space.
	union {
		char spare[48];
		void *pointer;
		u64 id;
		int level;
		struct uid_key entry;
		struct subuid_key subuid;
		struct {
			u32 uid;
			struct allowance allowance;
		} fresh;
	} scratch;
};

// No name is copied beyond `end_of_cut_name`, but the verifier adds the greatest size to the greatest offset.
_Static_assert(sizeof(struct caller) >= sizeof(struct path_key) + NAME_BYTES, "enlarge `spare`");

// Computes an address afresh. The compiler would otherwise keep each in a stack slot of its own.
#define FRESH(pointer) ({ typeof(pointer) opaque = (pointer); asm volatile("" : "+r"(opaque)); opaque; })

// A kernel field's value. A failed read gives zero, and so does every read through a null pointer.
#define POINTER(field) ({ READ(FRESH(caller)->scratch.pointer, field); (typeof(field))caller->scratch.pointer; })
#define NUMBER(slot, field) ({ READ(FRESH(caller)->scratch.slot, field); caller->scratch.slot; })

// Either right opens the device.
struct wanted {
	u32 own, whole;
};

// Fills `top`, and returns how much of it is valid or -1.
INLINE int find_ancestors(struct caller *caller)
{
	struct css_set *set = POINTER(current_task()->cgroups);
	struct cgroup *cgroup = POINTER(set->dfl_cgrp);

	if (READ(FRESH(caller)->scratch.level, cgroup->level))
		return -1;

	int level = caller->scratch.level;

	if (FIELD_EXISTS(cgroup->ancestors)) {
		u64 count = (u32)level;

		if (count > MAX_DEPTH)
			count = MAX_DEPTH;
		return read_kernel(caller->top, count * sizeof(cgroup), (char *)&cgroup->ancestors + sizeof(cgroup)) ? -1 : count;
	}

#pragma nounroll
	for (int step = 0; step < MAX_CLIMB && level > MAX_DEPTH; step++) {
		cgroup = (struct cgroup *)POINTER(cgroup->self.parent);
		level = NUMBER(level, cgroup->level);
	}
	if (level > MAX_DEPTH || !cgroup)
		return -1;
#pragma nounroll
	for (int i = MAX_DEPTH - 1; i >= 0; i--) {
		if (i < level) {
			caller->top[i] = cgroup;
			cgroup = (struct cgroup *)POINTER(cgroup->self.parent);
		}
	}
	return level;
}

// Of the names read so far. The rest of the path is still zero.
INLINE u16 hash_of(const struct path_key *key)
{
	u64 sum = 0;

#pragma unroll
	for (int i = 0; i < PATH_BYTES / 8; i++)
		sum += ((const u64 *)key->path)[i];
	return (sum ^ sum >> 32) * GOLDEN_RATIO >> 48;
}

// Writes as much of the caller's path as fits into its key, and returns how much that is or -1.
INLINE int read_path(struct caller *caller, u32 depth)
{
	u64 length = 0;

#pragma nounroll
	for (u64 i = 0; i < MAX_DEPTH && i < depth && length < PATH_BYTES; i++) {
		struct kernfs_node *node = POINTER(caller->top[i]->kn);
		const char *name = POINTER(node->name);
		u64 room = PATH_BYTES + 1 - length;
		long copied = read_kernel_str(FRESH(caller)->key.path + length, room < NAME_BYTES ? room : NAME_BYTES, name);

		if (copied <= 0)
			return -1;
		if (copied >= NAME_BYTES) {
			// It may have been cut. With its NUL it would match a shorter name.
			length += NAME_BYTES - 1;
			break;
		}
		length += copied;
		caller->hashes[i] = hash_of(&caller->key);
	}
	return length < PATH_BYTES ? length : PATH_BYTES;
}

INLINE struct cgroup_rule *rule_with(struct caller *caller, u16 names, u16 hash)
{
	caller->key.names = names;
	caller->key.hash = hash;
	return map_lookup(&cgroups, &FRESH(caller)->key);
}

// The writer adds longer rules first. Looking from the root down, whoever sees a new rule sees those too.
INLINE struct cgroup_rule *longest_rule(struct caller *caller, u32 depth, u32 length)
{
	caller->key.bits = (2 * sizeof(u16) + length) * 8;

	struct cgroup_rule *rule = rule_with(caller, 0, 0);

#pragma nounroll
	for (u64 i = 0; i < MAX_DEPTH && i < depth; i++)
		rule = rule_with(caller, i + 1, caller->hashes[i]) ?: rule;
	return rule;
}

INLINE int has_right(const struct cgroup_rule *rule, u64 right)
{
	u64 word = right / 64;

	asm volatile("" : "+r"(word));
	return word < RIGHT_WORDS && (rule->rights[word] >> (right % 64) & 1);
}

INLINE int is_replaced(const struct cgroup_rule *rule, struct caller *caller)
{
	if (!rule->bound_id)
		return 0;

	// Linux 5.10 refuses to load from the stack at a variable offset, but its helpers can.
	struct cgroup *cgroup = POINTER(caller->top[rule->bound_top % MAX_DEPTH]);
	struct kernfs_node *node = POINTER(cgroup->kn);

	return NUMBER(id, node->id) != rule->bound_id;
}

INLINE int has_entry(struct caller *caller, u32 uid, u32 right)
{
	caller->scratch.entry = (struct uid_key){ 64, uid, right };

	u64 *deadline = map_lookup(&uids, &FRESH(caller)->scratch.entry);

	return deadline && boot_ns() < *deadline;
}

INLINE int user_may(struct caller *caller, u32 uid, struct wanted wanted)
{
	if (has_entry(caller, uid, wanted.whole) || has_entry(caller, uid, wanted.own))
		return ALLOW;
	caller->scratch.subuid = (struct subuid_key){ 32, { uid >> 24, uid >> 16, uid >> 8, uid } };

	u32 *owner = map_lookup(&subuids, &caller->scratch.subuid);

	return owner && (has_entry(caller, *owner, wanted.whole) || has_entry(caller, *owner, wanted.own));
}

INLINE int is_system_user(const struct settings *set, u32 uid)
{
	if (uid >= FIRST_GREETER_UID && uid <= LAST_GREETER_UID)
		return set->allows_greeters;
	return uid < set->first_regular_uid;
}

INLINE int decide_by_uid(struct caller *caller, const struct settings *set, struct wanted wanted, const struct cgroup_rule *rule)
{
	u32 uid = current_uid_gid();
	int is_in_reach = 1;

	if (rule && rule->effect == AS_OWNER) {
		uid = rule->exempt_uid;
		is_in_reach = has_right(rule, wanted.whole) || has_right(rule, wanted.own);
	}
	if (is_in_reach && (is_system_user(set, uid) || user_may(caller, uid, wanted)))
		return ALLOW;
	return user_may(caller, uid, (struct wanted){ ANY_AMD_GPU, ANY_NVIDIA_GPU }) ? DENY_HOLDER : DENY;
}

INLINE int decide(struct caller *caller, int depth, const struct settings *set, struct wanted wanted)
{
	if (depth < 0)
		return DENY;

	u32 deepest = set->depth, levels = (u32)depth < deepest ? depth : deepest;
	int length = read_path(caller, levels);

	if (length < 0)
		return DENY;

	struct cgroup_rule *rule = longest_rule(caller, levels, length);

	if (rule && rule->effect == ONLY_EXEMPTS && depth == rule->bound_top + 1 && (u32)current_uid_gid() == rule->exempt_uid)
		return ALLOW;
	if (!rule || rule->effect != DECIDES)
		return decide_by_uid(caller, set, wanted, rule);

	int refusal = DENY;

	// A rule whose cgroup has been replaced acts as the scheduler's tree around it.
	if (!is_replaced(rule, caller)) {
		if (has_right(rule, wanted.whole) || has_right(rule, wanted.own))
			return ALLOW;
		if (has_right(rule, ANY_NVIDIA_GPU) || has_right(rule, ANY_AMD_GPU))
			refusal = DENY_HOLDER;
		if (rule->bound_id || !rule->exempts)
			return refusal;
	}

	u32 uid = current_uid_gid();

	return uid == 0 || uid == rule->exempt_uid ? ALLOW : refusal;
}

// Keeps one user's flood from crowding the others out of the ring. Races only blur the limit.
INLINE int may_report(struct caller *caller)
{
	struct allowance *fresh = &caller->scratch.fresh.allowance;

	caller->scratch.fresh.uid = current_uid_gid();
	*fresh = (struct allowance){ boot_ns() / 1000000000, 1 };

	struct allowance *spent = map_lookup(&allowances, &caller->scratch.fresh.uid);

	if (spent && spent->second == fresh->second)
		return spent->reports++ < REPORTS_PER_SECOND;
	map_update(&allowances, &caller->scratch.fresh.uid, fresh, 0);
	return 1;
}

INLINE void count_refusal(u32 is_holder)
{
	u64 *count = map_lookup(&denied, &is_holder);

	if (count)
		__sync_fetch_and_add(count, 1);
}

INLINE void report(const struct bpf_cgroup_dev_ctx *ctx, struct caller *caller, int depth, u32 audit)
{
	if (!may_report(caller))
		return;

	int length = depth < 0 ? 0 : read_path(caller, depth);
	struct denial *denial = ring_reserve(&denials, sizeof(*denial), 0);

	if (!denial)
		return;
	denial->uid = current_uid_gid();
	denial->major = ctx->major;
	denial->minor = ctx->minor;
	denial->audit = audit;
	READ(denial->pid, current_task()->tgid);
	READ(denial->program, current_task()->comm);
	denial->cgroup_bytes = length < 0 ? 0 : length;
	READ(denial->cgroup, FRESH(caller)->key.path);
	ring_submit(denial, 0);
}

INLINE u32 *whole_gpu_of(struct device_key device)
{
	return map_lookup(&devices, &device);
}

SECTION("cgroup/dev")
int gpu_gate(struct bpf_cgroup_dev_ctx *ctx)
{
	if (ctx->major < NVIDIA_MAJOR)
		return ALLOW;

	const struct device_key device = { ctx->major, ctx->minor };
	u32 access = ctx->access_type >> 16, zero = 0;

	if ((u16)ctx->access_type != DEVICE_CHAR || access == ACCESS_MKNOD)
		return ALLOW;

	struct settings *set = map_lookup(&settings, &zero);
	struct wanted wanted = { device.minor, device.minor };

	if (!set)
		return DENY;
	if (device.major == NVIDIA_MAJOR) {
		if (device.minor <= LAST_GPU_MINOR)
			wanted.whole += WHOLE_GPU_RIGHTS;
		else if (device.minor != MODESET_MINOR)
			return ALLOW;
	} else if (device.major == DRM_MAJOR) {
		u32 *whole = whole_gpu_of(device);

		if (!whole)
			return ALLOW;
		wanted.own = wanted.whole = *whole;
	} else if (device.major == set->caps_major && device.minor >= FIRST_MIG_CAP && device.minor <= LAST_MIG_CAP) {
		u32 *whole = whole_gpu_of(device);

		wanted.own += CAP_RIGHTS;
		wanted.whole = whole ? *whole : wanted.own;
	} else {
		return ALLOW;
	}

	struct caller stack = {}, *caller = &stack;
	int depth = find_ancestors(caller);
	int verdict = decide(caller, depth, set, wanted);

	if (verdict == ALLOW)
		return ALLOW;
	// access(F_OK) asks for nothing, and is how a program finds out quietly what it may open.
	if (access) {
		count_refusal(verdict == DENY_HOLDER);
		// CUDA and NVML try every GPU, so a holder's healthy program is refused all the others.
		if (verdict == DENY)
			report(ctx, caller, depth, set->audit);
	}
	return set->audit ? ALLOW : DENY;
}

// The kernel lends its read helpers only to programs under a GPL-compatible licence, as MIT is.
char licence[] SECTION("license") = "Dual MIT/GPL";
