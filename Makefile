# `make demo` shows it, `make test` tests it, `make deb` or `make install` delivers it.
# `make`, `make install` and `make deb` install no tools: `make deps` does that for them, through
# sudo and apt. The demo and the tests install their own. docs/development/testing.md describes the
# test targets.

CARGO ?= cargo
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/gpu-gate
VENV := $(CACHE)/venv
PROMTOOL := $(CACHE)/bin/promtool
# On a fresh machine this is needed before a compiler has been installed.
MULTIARCH := $(or $(shell $(CC) -print-multiarch 2>/dev/null),$(shell uname -m)-linux-gnu)
PAM_DIRECTORY ?= $(shell packaging/pam-directory.sh $(MULTIARCH))

# The package is linked against Debian 11's C library, so that it runs on old hosts too. That takes
# a Debian mirror, so elsewhere it is linked against the host's.
PORTABLE ?= $(if $(or $(NODE_MIRROR),$(shell grep -x ID=debian /etc/os-release)),yes,no)
SYSROOT := $(CACHE)/sysroot-$(MULTIARCH)
OLD_LIBRARIES := -C link-arg=--sysroot=$(SYSROOT) -C link-arg=-B$(SYSROOT)/usr/lib/$(MULTIARCH) \
	-C link-arg=-L$(SYSROOT)/usr/lib/$(MULTIARCH) -C link-arg=-L$(SYSROOT)/lib/$(MULTIARCH)

export PATH := $(PATH):$(CACHE)/bin

NODE := $(CARGO) run -q -p gpu-gate-node --
SCENARIOS := $(CARGO) test -p gpu-gate-node --test scenarios --
# Has cargo run the test, and only the test, through sudo.
HOST := $(shell rustc -vV 2>/dev/null | sed -n 's/^host: //p' | tr a-z- A-Z_)
AS_ROOT := $(if $(filter 0,$(shell id -u)),,CARGO_TARGET_$(HOST)_RUNNER=sudo)
ON_NODE := tests/node/with-node.sh
QUICK_SCENARIOS := $(ON_NODE) $(SCENARIOS) --skip long::

.PHONY: all deps install uninstall deb demo lint node-tools bench fuzz clean
.PHONY: test test-unit test-kernel test-gpu test-node test-long test-faults test-upgrade test-matrix test-pbs

# $(call build,LINKER FLAGS)
define build
	$(CARGO) rustc --locked --release -p gpu-gate --bin gpu-gate -- $(1)
	$(CARGO) rustc --locked --release -p pam_gpu_gate -- $(1)
endef

# $(call stage,ROOT)
define stage
	$(TARGET)/release/gpu-gate install-files $(1)/
	install -D -m 644 $(TARGET)/release/libpam_gpu_gate.so $(1)$(PAM_DIRECTORY)/pam_gpu_gate.so
	install -D -m 644 -t $(1)/usr/share/doc/gpu-gate README.md CONTRIBUTING.md SECURITY.md LICENSE-*
	install -D -m 644 -t $(1)/usr/share/doc/gpu-gate/docs/guide docs/guide/*
	install -D -m 644 -t $(1)/usr/share/doc/gpu-gate/docs/development docs/development/*.md
endef

all:
	@packaging/require.sh build
	$(call build,)

deps:
	tests/tools.sh build deb

# Under sudo there is often no cargo, or an old one, so there this takes what `make` has built.
install: $(if $(SUDO_USER),,all)
	@test -x $(TARGET)/release/gpu-gate || { echo 'run `make` first, as a user who has cargo' >&2; exit 1; }
	$(call stage,$(DESTDIR))
	$(if $(DESTDIR),,sh packaging/debian/postinst configure)

uninstall:
	$(if $(DESTDIR),,sh packaging/debian/prerm remove)
	rm -rf $(TARGET)/uninstall
	$(call stage,$(TARGET)/uninstall)
	cd $(TARGET)/uninstall && find . ! -type d -exec rm -f $(DESTDIR)/{} \;
	rm -rf $(addprefix $(DESTDIR)/usr/,libexec/gpu-gate share/gpu-gate share/doc/gpu-gate)

$(SYSROOT):
	@packaging/require.sh sysroot
	packaging/sysroot.sh $@

deb: $(if $(filter yes,$(PORTABLE)),$(SYSROOT))
	@packaging/require.sh build deb
	$(call build,$(if $(filter yes,$(PORTABLE)),$(OLD_LIBRARIES)))
	rm -rf $(TARGET)/stage
	$(call stage,$(TARGET)/stage)
	packaging/deb.sh $(TARGET)/stage target/debian

demo: node-tools
	$(NODE) demo $(if $(STAY),--stay)

$(VENV):
	python3 -m venv $@.new
	$@.new/bin/python -m pip install -q mypy ruff
	mv $@.new $@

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

# An emulated node leaves most of a core idle, so the other tests run beside it. They print in one piece.
test: $(PROMTOOL) node-tools
	@{ said=$$(nice $(MAKE) -s lint test-unit test-kernel 2>&1); passed=$$?; echo "$$said"; exit $$passed; } & \
		$(QUICK_SCENARIOS); passed=$$?; wait $$! && exit $$passed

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
demo test test-node test-long: NODE_STEP := up
node-tools:
	tests/tools.sh build deb node
	@$(NODE) $(NODE_STEP) >/dev/null & $(MAKE) -s deb && wait $$! || { wait; $(ON_NODE) false; }

test-node: $(PROMTOOL) node-tools
	$(QUICK_SCENARIOS)

test-long: $(PROMTOOL) node-tools
	$(ON_NODE) $(SCENARIOS) long:: --skip faults::

LAST_RELEASE := NODE_LAST_DEB=$(TARGET)/last/last-release.deb

test-faults: node-tools
	tests/node/next-release.sh $(TARGET)/next
	tests/node/last-release.sh $(TARGET)/last
	$(LAST_RELEASE) NODE_NEXT_DEB=$$(echo $(TARGET)/next/target/debian/*.deb) \
		$(ON_NODE) $(SCENARIOS) --nocapture faults:: daemon_down::

test-upgrade: node-tools
	tests/node/last-release.sh $(TARGET)/last
	$(LAST_RELEASE) $(ON_NODE) $(SCENARIOS) --nocapture faults::upgrade::

CORE_SCENARIOS := ways_in::every_way_in_is_closed ways_in::root ways_in::other logins:: \
	daemon_down:: grants::a_grant_works grants::a_grant_can grants::a_member grants::the_daemon platforms::a_deep \
	setup::grants_and_reloads
JOB_SCENARIOS := slurm_jobs:: slurm_gres::long::a_job slurm_site:: slurm_visible:: slurm_changes:: reserve:: race::

# Compilers differ in how much of the filter's small stack they use.
test-matrix: node-tools
	tests/tools.sh matrix
	for clang in /usr/bin/clang-[0-9]*; do CLANG=$$clang $(MAKE) test-kernel || exit; done
	NODE_RELEASE=bullseye $(ON_NODE) $(SCENARIOS) $(CORE_SCENARIOS) --skip queues_command
	NODE_RELEASE=bookworm $(ON_NODE) $(SCENARIOS) $(CORE_SCENARIOS) $(JOB_SCENARIOS)
	NODE_RELEASE=trixie $(ON_NODE) $(SCENARIOS) $(CORE_SCENARIOS) $(JOB_SCENARIOS) htcondor
	NODE_RELEASE=forky $(ON_NODE) $(SCENARIOS) $(CORE_SCENARIOS) $(JOB_SCENARIOS) htcondor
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
