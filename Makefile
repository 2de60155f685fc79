# `make demo` shows it, `make test` tests it, `make deb` or `make install` delivers it.
# Each installs what it needs through apt. docs/testing.md describes the test targets.

CARGO ?= cargo
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/gpu-gate
VENV := $(CACHE)/venv
MULTIARCH := $(shell $(CC) -print-multiarch 2>/dev/null)
PAM_DIRECTORY ?= $(if $(MULTIARCH),/usr/lib/$(MULTIARCH),$(firstword $(wildcard /usr/lib64) /usr/lib))/security

# The package is linked against an old C library, so that it runs on old hosts too.
PORTABLE ?= yes
SYSROOT := $(CACHE)/sysroot-$(MULTIARCH)
OLD_LIBRARIES := -C link-arg=--sysroot=$(SYSROOT) -C link-arg=-B$(SYSROOT)/usr/lib/$(MULTIARCH) \
	-C link-arg=-L$(SYSROOT)/usr/lib/$(MULTIARCH) -C link-arg=-L$(SYSROOT)/lib/$(MULTIARCH)

export PATH := $(PATH):$(CACHE)/bin

NODE := $(CARGO) run -q -p gpu-gate-node --
SCENARIOS := $(CARGO) test -p gpu-gate-node --test scenarios --
ON_NODE := tests/node/with-node.sh

.PHONY: all install uninstall deb demo lint test test-unit test-node test-long test-pbs clean

# $(call build,LINKER FLAGS)
define build
	$(CARGO) rustc --locked --release -p gpu-gate --bin gpu-gate -- $(1)
	$(CARGO) rustc --locked --release -p pam_gpu_gate -- $(1)
endef

# $(call stage,ROOT)
define stage
	$(TARGET)/release/gpu-gate install-files $(1)/
	install -D -m 644 $(TARGET)/release/libpam_gpu_gate.so $(1)$(PAM_DIRECTORY)/pam_gpu_gate.so
	install -D -m 644 -t $(1)/usr/share/doc/gpu-gate README.md LICENSE-*
	install -D -m 644 -t $(1)/usr/share/doc/gpu-gate/docs docs/*.md
endef

all:
	tests/tools.sh build
	$(call build,)

# Under sudo there is often no cargo, so this takes what `make` has built, if it has.
install: $(if $(shell command -v $(CARGO)),all)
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
	tests/tools.sh deb
	packaging/sysroot.sh $@

deb: $(if $(filter yes,$(PORTABLE)),$(SYSROOT))
	tests/tools.sh build
	$(call build,$(if $(filter yes,$(PORTABLE)),$(OLD_LIBRARIES)))
	rm -rf $(TARGET)/stage
	$(call stage,$(TARGET)/stage)
	packaging/deb.sh $(TARGET)/stage target/debian

demo: deb
	tests/tools.sh node
	$(NODE) demo $(if $(STAY),--stay)

$(VENV):
	python3 -m venv $@.new
	$@.new/bin/python -m pip install -q mypy ruff
	mv $@.new $@

# Unpacked rather than installed, since in Debian 12 its package would start a server.
$(CACHE)/bin/promtool:
	apt-cache show prometheus >/dev/null 2>&1 || apt-get update -qq
	mkdir -p $(@D)
	cd $$(mktemp -d) && { apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus; } && \
		dpkg-deb -x ./*.deb . && install usr/bin/promtool $@ && rm -r "$$PWD"

lint:
	tests/tools.sh build lint
	$(MAKE) -s $(VENV) $(CACHE)/bin/promtool
	promtool check rules config/alerts.yml
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	git grep -lE '^#!/(usr/)?bin/(env )?(ba)?sh' -- ':!*.rs' ':!*.md' | xargs shellcheck
	$(VENV)/bin/ruff check -q .
	$(VENV)/bin/ruff format -q --check .
	$(VENV)/bin/python -m mypy --strict config/pbs tests/pbs

test: lint test-unit test-node

test-unit:
	tests/tools.sh build
	$(CARGO) test --locked
	python3 -m unittest discover -s tests/pbs

test-node: deb
	tests/tools.sh node
	$(MAKE) -s $(CACHE)/bin/promtool
	$(ON_NODE) $(SCENARIOS) --skip long::

test-long: deb
	tests/tools.sh node
	$(ON_NODE) $(SCENARIOS) long::

test-pbs: deb
	@test -n '$(PBS_ROOT)' || { echo 'name an installed OpenPBS tree: make test-pbs PBS_ROOT=DIR' >&2; exit 1; }
	tests/tools.sh node
	PBS_ROOT='$(abspath $(PBS_ROOT))' NODE_NAME=$${NODE_NAME:-pbs} $(ON_NODE) $(CARGO) test -p gpu-gate-node --test pbs -- --ignored

clean:
	$(CARGO) clean
