# `make demo` shows it, `make test` tests it, and `make deb`, `make rpm` or `make install` delivers
# it. Those three install no system packages: `make deps` does that for them, through sudo and apt.
# The demo and the tests install their own. docs/development/testing.md describes the test targets.

CARGO ?= cargo
# One whose Rust has the standard library for ARCH.
CROSS_CARGO ?= $(CARGO)
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/gpu-gate
VENV := $(CACHE)/venv
ANSIBLE := $(CACHE)/ansible
PROMTOOL := $(CACHE)/bin/promtool
HOST_ARCH := $(shell uname -m)
# The architecture to package for. Name another on the command line: x86_64 or aarch64.
ARCH := $(HOST_ARCH)
# On a fresh machine this is needed before a compiler has been installed.
MULTIARCH := $(or $(shell $(CC) -print-multiarch 2>/dev/null),$(HOST_ARCH)-linux-gnu)
PAM_DIRECTORY ?= $(shell packaging/pam-directory.sh $(MULTIARCH))

ifeq ($(ARCH),$(HOST_ARCH))
LINKER := cc
PACKAGED := $(TARGET)/release
PACKAGES := target
else
LINKER := $(ARCH)-linux-gnu-gcc
TRIPLE := $(ARCH)-unknown-linux-gnu
PACKAGED := $(TARGET)/$(TRIPLE)/release
PACKAGES := target/$(TRIPLE)
CROSS := --target $(TRIPLE) --config 'target.$(TRIPLE).linker="$(LINKER)"'
endif

# A package is linked against glibc 2.28, so that it runs on old hosts too. micromamba fetches that
# library. Without it, a package is linked against this host's.
PORTABLE ?= $(if $(or $(CROSS),$(shell command -v micromamba)),yes,no)
SYSROOT := $(if $(filter yes,$(PORTABLE)),$(CACHE)/glibc-2.28-$(ARCH))
# The compiler's own libgcc_s is built for a newer C library.
OLD_LIBRARIES := -C link-arg=--sysroot=$(SYSROOT) -C link-arg=-B$(SYSROOT)/usr/lib64 \
	-C link-arg=-L$(SYSROOT)/usr/lib64 -C link-arg=-Wl,--allow-shlib-undefined

export PATH := $(PATH):$(CACHE)/bin:$(ANSIBLE)/bin

NODE := $(CARGO) run -q -p gpu-gate-node --
SCENARIOS := $(CARGO) test -p gpu-gate-node --test scenarios --
# Has cargo run the test, and only the test, through sudo.
HOST := $(shell rustc -vV 2>/dev/null | sed -n 's/^host: //p' | tr a-z- A-Z_)
AS_ROOT := $(if $(filter 0,$(shell id -u)),,CARGO_TARGET_$(HOST)_RUNNER=sudo)
ON_NODE := tests/node/with-node.sh
# Most targets share their scenarios among several nodes, by default one a core, up to 4.
NODES ?= $(shell OMP_THREAD_LIMIT=4 nproc)
# A second CPU would have no core of its own, and the first would spin while it waits for that one.
POOL = NODE_POOL=$(NODES) NODE_CPUS=$(or $(NODE_CPUS),1)
ON_NODES = $(POOL) RUST_TEST_THREADS=$(NODES) $(ON_NODE)
PLATFORMS := bullseye bookworm trixie forky rhel-like arm64
QUICK_SCENARIOS = $(ON_NODES) $(SCENARIOS) --skip long::

.PHONY: all deps install uninstall packaged deb rpm demo lint lint-packages node-tools bench fuzz clean
.PHONY: test test-unit test-kernel test-gpu test-node test-long test-faults test-upgrade test-pbs
.PHONY: test-matrix test-compilers test-boots $(addprefix test-on-,$(PLATFORMS))
# The targets share the nodes and the staged files.
.NOTPARALLEL:

# $(call build,CARGO,ITS FLAGS,LINKER FLAGS)
define build
	$(1) rustc --locked --release $(2) -p gpu-gate --bin gpu-gate -- $(3)
	$(1) rustc --locked --release $(2) -p pam_gpu_gate -- $(3)
endef

# $(call stage,ROOT,DIRECTORY OF THE BUILD,PAM'S DIRECTORY)
# The binary writes most files, and replaces itself in one step so that no hook is ever missing. One
# for another architecture cannot run, so this host's does that, and is then overwritten.
define stage
	$(TARGET)/release/gpu-gate install-files $(1)/
	$(if $(filter-out $(TARGET)/release,$(2)),install -m 755 $(2)/gpu-gate $(1)/usr/bin/gpu-gate)
	install -D -m 644 $(2)/libpam_gpu_gate.so $(1)$(3)/pam_gpu_gate.so
	install -D -m 644 -t $(1)/usr/share/doc/gpu-gate README.md CONTRIBUTING.md SECURITY.md LICENSE-*
	install -D -m 644 -t $(1)/usr/share/doc/gpu-gate/docs/guide docs/guide/*
	install -D -m 644 -t $(1)/usr/share/doc/gpu-gate/docs/development docs/development/*.md
endef

all:
	@packaging/require.sh build
	$(call build,$(CARGO),,)

deps:
	tests/tools.sh build deb rpm $(if $(CROSS),$(ARCH))

# Under sudo there is often no cargo, or an old one, so there this takes what `make` has built.
install: $(if $(SUDO_USER),,all)
	@test -x $(TARGET)/release/gpu-gate || { echo 'run `make` first, as a user who has cargo' >&2; exit 1; }
	$(call stage,$(DESTDIR),$(TARGET)/release,$(PAM_DIRECTORY))
	$(if $(DESTDIR),,sh packaging/after-install.sh)

uninstall:
	$(if $(DESTDIR),,sh packaging/before-removal.sh)
	rm -rf $(TARGET)/uninstall
	$(call stage,$(TARGET)/uninstall,$(TARGET)/release,$(PAM_DIRECTORY))
	cd $(TARGET)/uninstall && find . ! -type d -exec rm -f $(DESTDIR)/{} \;
	rm -rf $(addprefix $(DESTDIR)/usr/,libexec/gpu-gate share/gpu-gate share/doc/gpu-gate)

$(CACHE)/glibc-2.28-%:
	@packaging/require.sh sysroot
	packaging/sysroot.sh $* $(LINKER) $@

packaged: $(SYSROOT)
	@packaging/require.sh build
	$(if $(CROSS),$(MAKE) packaged ARCH=$(HOST_ARCH))
	$(call build,$(if $(CROSS),$(CROSS_CARGO),$(CARGO)),$(CROSS),$(if $(SYSROOT),$(OLD_LIBRARIES)))

deb: packaged
	@packaging/require.sh deb
	rm -rf $(TARGET)/stage
	$(call stage,$(TARGET)/stage,$(PACKAGED),/usr/lib/$(ARCH)-linux-gnu/security)
	packaging/deb.sh $(ARCH) $(TARGET)/stage $(PACKAGES)/debian

rpm: packaged
	@packaging/require.sh rpm
	rm -rf $(TARGET)/stage-rpm
	$(call stage,$(TARGET)/stage-rpm,$(PACKAGED),/usr/lib64/security)
	packaging/rpm.sh $(ARCH) $(TARGET)/stage-rpm $(PACKAGES)/rpm

lint-packages: $(ANSIBLE)/bin/ansible-lint
	tests/tools.sh build deb rpm lint-packages
	$(MAKE) -s deb rpm
	lintian --fail-on error,warning $(PACKAGES)/debian/*.deb
	rpmlint --strict --config packaging/rpm/rpmlint.toml $(PACKAGES)/rpm/*.rpm
	cd ansible && ansible-lint --offline --strict --project-dir . . </dev/null

demo: node-tools
	$(NODE) demo $(if $(STAY),--stay)

$(VENV):
	python3 -m venv $@.new
	$@.new/bin/python -m pip install -q mypy ruff
	mv $@.new $@

# Its programs name their directory, so it cannot be made elsewhere and then moved.
$(ANSIBLE)/bin/ansible-lint:
	tests/tools.sh lint
	python3 -m venv $(ANSIBLE)
	$(ANSIBLE)/bin/python -m pip install -q ansible-core ansible-lint

# Unpacked rather than installed, since in Debian 12 its package would start a server.
$(PROMTOOL):
	tests/tools.sh lint
	mkdir -p $(@D)
	cd $$(mktemp -d) && { apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus; } && \
		dpkg-deb -x ./*.deb . && install usr/bin/promtool $@ && rm -r "$$PWD"

lint:
	tests/tools.sh build lint
	$(MAKE) -s $(VENV) $(PROMTOOL)
	tests/prometheus.sh
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	RUSTDOCFLAGS='-D warnings' $(CARGO) doc --locked --workspace --no-deps --document-private-items
	CARGO='$(CARGO)' tests/deny.sh $(CACHE)
	git grep -lE '^#!/(usr/)?bin/(env )?(ba)?sh' -- ':!*.rs' ':!*.md' | xargs shellcheck
	$(VENV)/bin/ruff check -q .
	$(VENV)/bin/ruff format -q --check .
	$(VENV)/bin/python -m mypy --strict config/pbs tests/pbs

# What needs no node runs while the nodes and the package are prepared, and prints in one piece.
test:
	tests/tools.sh build deb node lint
	@{ said=$$($(MAKE) -s lint test-unit test-kernel 2>&1); passed=$$?; echo "$$said"; exit $$passed; } & \
		$(POOL) $(MAKE) -s node-tools NODE_STEP=up && wait $$! || { wait; $(ON_NODES) false; }
	$(QUICK_SCENARIOS)

test-unit:
	tests/tools.sh build
	$(CARGO) test --locked
	python3 -m unittest discover -s tests/pbs

# Attaches the filter to a scratch cgroup of this machine, which takes root.
test-kernel:
	$(AS_ROOT) $(CARGO) test --locked --lib -- --ignored --nocapture kernel_tests:: --skip kernel_tests::bench

# Where sudo would ask for a password, this runs without root and says what it skipped.
test-gpu:
	tests/tools.sh build
	$(CARGO) build --locked
	$(if $(shell sudo -n true 2>/dev/null && echo yes),sudo) \
		env PATH="$$PATH" LD_LIBRARY_PATH="$${LD_LIBRARY_PATH-}" $(TARGET)/debug/gpu-gate selftest

# The node and the package are prepared side by side, since each leaves a core idle for minutes.
NODE_STEP := build
demo: NODE_STEP := up
node-tools:
	tests/tools.sh build deb node
	@$(NODE) $(NODE_STEP) >/dev/null & $(MAKE) -s deb && wait $$! || { wait; $(ON_NODES) false; }

test-node: $(PROMTOOL) node-tools
	$(QUICK_SCENARIOS)

# Its races should also be run in true parallel, and one of its sites needs two CPUs.
test-long: NODE_CPUS ?= 2
test-long: $(PROMTOOL) node-tools lint-packages
	$(ON_NODES) $(SCENARIOS) long:: --skip faults::

LAST_RELEASE := NODE_LAST_DEB=$(TARGET)/last/last-release.deb

test-faults: node-tools
	tests/node/next-release.sh $(TARGET)/next deb
	tests/node/last-release.sh $(TARGET)/last
	$(LAST_RELEASE) NODE_NEXT_DEB=$$(echo $(TARGET)/next/target/debian/*.deb) \
		$(ON_NODE) $(SCENARIOS) --nocapture faults:: daemon_down::

test-upgrade: node-tools
	tests/node/last-release.sh $(TARGET)/last
	$(LAST_RELEASE) $(ON_NODE) $(SCENARIOS) --nocapture faults::upgrade::

CORE_SCENARIOS := ways_in::every_way_in_is_closed ways_in::root ways_in::other logins:: \
	daemon_down:: grants::a_grant_works grants::a_grant_can grants::a_member grants::the_daemon platforms::a_deep \
	setup::grants_and_reloads
BASIC_JOB_SCENARIOS := slurm_jobs::a_batch slurm_jobs::srun_opens slurm_jobs::jobs_that_run
JOB_SCENARIOS := slurm_jobs:: slurm_gres::long::a_job slurm_site:: slurm_visible:: slurm_changes:: reserve:: race::

test-matrix: test-compilers $(addprefix test-on-,$(PLATFORMS)) test-boots

# Compilers differ in how much of the filter's small stack they use.
test-compilers:
	tests/tools.sh build matrix
	for clang in /usr/bin/clang-[0-9]*; do CLANG=$$clang $(MAKE) test-kernel || exit; done

test-on-bullseye: node-tools
	NODE_RELEASE=bullseye $(ON_NODES) $(SCENARIOS) $(CORE_SCENARIOS) --skip queues_command

test-on-bookworm: node-tools
	NODE_RELEASE=bookworm $(ON_NODES) $(SCENARIOS) $(CORE_SCENARIOS) $(JOB_SCENARIOS)

test-on-trixie test-on-forky: test-on-%: node-tools
	NODE_RELEASE=$* $(ON_NODES) $(SCENARIOS) $(CORE_SCENARIOS) $(JOB_SCENARIOS) htcondor

test-on-rhel-like: node-tools
	tests/tools.sh rpm
	$(MAKE) -s rpm
	tests/node/next-release.sh $(TARGET)/next rpm
	NODE_RELEASE=rhel-like NODE_NEXT_RPM=$$(echo $(TARGET)/next/target/rpm/*.rpm) \
		$(ON_NODES) $(SCENARIOS) --include-ignored $(CORE_SCENARIOS) $(BASIC_JOB_SCENARIOS) rhel_like::

test-on-arm64: node-tools
	tests/tools.sh aarch64 arm64-node
	cargo=$$(tests/arm64-cargo.sh $(CACHE)) && $(MAKE) -s deb ARCH=aarch64 CROSS_CARGO="$$cargo"
	NODE_RELEASE=arm64 $(ON_NODES) $(SCENARIOS) $(CORE_SCENARIOS) $(BASIC_JOB_SCENARIOS)

test-boots: node-tools
	NODE_NAME=boots $(ON_NODE) $(SCENARIOS) --ignored platforms::boots

test-pbs: node-tools
	@test -n '$(PBS_ROOT)' || { echo 'name an installed OpenPBS tree: make test-pbs PBS_ROOT=DIR' >&2; exit 1; }
	PBS_ROOT='$(abspath $(PBS_ROOT))' NODE_NAME=$${NODE_NAME:-pbs} $(ON_NODE) $(CARGO) test -p gpu-gate-node --test pbs -- --ignored

bench: node-tools
	$(AS_ROOT) $(CARGO) test --locked --release -p gpu-gate --lib -- --ignored --nocapture kernel_tests::bench::a_jobs
	$(ON_NODE) $(SCENARIOS) --ignored --nocapture --test-threads=1 bench::

FUZZ_SECONDS := 120
COVERAGE := -C passes=sancov-module -C llvm-args=-sanitizer-coverage-level=3 \
	-C llvm-args=-sanitizer-coverage-inline-8bit-counters -C llvm-args=-sanitizer-coverage-pc-table \
	-C llvm-args=-sanitizer-coverage-trace-compares

# With --target, the flags leave the build scripts alone. It needs a C++ compiler.
fuzz:
	RUSTFLAGS='--cfg fuzzing -C opt-level=2 $(COVERAGE)' $(CARGO) run --locked -p gpu-gate-fuzz \
		--target $$(rustc -vV | sed -n 's/^host: //p') -- \
		-dict=tests/fuzz/words.dict -artifact_prefix=$(TARGET)/ -max_total_time=$(FUZZ_SECONDS)

clean:
	$(CARGO) clean
