//! The QEMU process behind a node. It outlives the program that started it.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::Duration;

use crate::spec::{Link, Spec, cache};
use crate::ssh::Ssh;
use crate::{Output, wait_for};

/// With `norandmaps` programs start twice as fast, since QEMU can reuse the code that it
/// translated.
const KERNEL_ARGS: &str = "root=/dev/vda rw quiet net.ifnames=0 preempt=full \
                           mitigations=off norandmaps init_on_alloc=0 audit=0 no_timer_check \
                           cryptomgr.notests fsck.mode=skip";
/// QEMU 7.2 can leave an operand in the flags after `cmpxchg16b`. The kernel's allocator uses that
/// instruction where there is one, and an interrupt just then ends in a double fault.
const EMULATED_CPU: &str = "Nehalem,-cx16";
const KVM_BOOT: Duration = Duration::from_secs(45);
pub(crate) const EMULATED_BOOT: Duration = Duration::from_secs(300);

pub struct Machine {
    spec: Spec,
    dir: PathBuf,
}

impl Machine {
    pub fn new(spec: Spec) -> Self {
        let dir = cache().join("nodes").join(&spec.name);
        fs::create_dir_all(&dir).expect("cannot make the node's directory");
        Self { spec, dir }
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// Waits for a node of the pool that no other thread or process is using, and returns its lock.
    pub fn take(spec: &Spec) -> (Self, File) {
        loop {
            for member in spec.members() {
                let machine = Self::new(member);
                let file = File::create(machine.dir.join("lock")).expect("cannot make a lock");
                match file.try_lock() {
                    Ok(()) => return (machine, file),
                    Err(TryLockError::WouldBlock) => {}
                    Err(TryLockError::Error(error)) => panic!("cannot lock the node: {error}"),
                }
            }
            thread::sleep(Duration::from_millis(50));
        }
    }

    pub fn is_running(&self) -> bool {
        UnixStream::connect(self.dir.join("monitor")).is_ok()
    }

    /// What the guest wrote to its console, if its kernel has panicked.
    pub fn crash(&self) -> Option<String> {
        let console = fs::read(self.dir.join("console")).ok()?;
        let console = String::from_utf8_lossy(&console);
        console
            .contains("Kernel panic")
            .then(|| console.into_owned())
    }

    /// An ssh command line for a person to use, without waiting for the node's lock.
    pub fn login(&self, user: &str, terminal: bool) -> Command {
        self.ssh().interactive(user, terminal)
    }

    /// The loopback port of its sshd.
    pub fn port(&self) -> String {
        fs::read_to_string(self.dir.join("port")).expect("the node has never run")
    }

    pub(crate) fn ssh(&self) -> Ssh {
        Ssh::new(self.port(), self.dir.join("ssh"))
    }

    /// Leaves the node running as specified, replacing one with another image or other hardware.
    pub(crate) fn ensure_running(&self) {
        let image = self.spec.image();
        let wanted = format!("{} {:?}", image.display(), self.spec);
        let record = self.dir.join("booted");
        if self.is_running()
            && fs::read_to_string(&record).is_ok_and(|booted| booted == wanted)
            && self.ssh().connect(Duration::from_secs(60))
        {
            return;
        }
        // A guest can hang at its start, most often under nested KVM, so there is a second try.
        let can_use_kvm = !self.spec.icount && !self.spec.is_arm64() && has_kvm();
        for kvm in [can_use_kvm, false] {
            self.stop();
            let how = if kvm { "KVM" } else { "emulation" };
            eprintln!("Booting the node {} under {how}.", self.spec.name);
            let started = self.start(&image, kvm);
            if !kvm {
                started.assert_success();
            }
            let limit = if kvm { KVM_BOOT } else { EMULATED_BOOT };
            if started.success() && self.ssh().connect(limit) {
                self.ssh().wait_for_boot();
                fs::write(record, wanted).expect("cannot record the boot");
                return;
            }
        }
        self.stop();
        panic!("the node did not boot: see {}/console", self.dir.display());
    }

    fn start(&self, image: &Path, kvm: bool) -> Output {
        let (spec, dir, image) = (&self.spec, self.dir.display(), image.display());
        let port = TcpListener::bind("127.0.0.1:0")
            .and_then(|listener| listener.local_addr())
            .expect("no free loopback port")
            .port();
        fs::write(self.dir.join("port"), port.to_string()).expect("cannot record the port");
        // If the last guest hung, this is all that says why.
        let _ = fs::rename(self.dir.join("console"), self.dir.join("console.before"));

        let (program, board, emulated_cpu, console) = if spec.is_arm64() {
            ("qemu-system-aarch64", "virt", "neoverse-n1", "ttyAMA0")
        } else {
            ("qemu-system-x86_64", "pc", EMULATED_CPU, "ttyS0")
        };
        let mut qemu = Command::new(program);
        let mut option = |name: &str, value: &str| {
            qemu.args([name, value]);
        };
        let cpus = if spec.icount { 1 } else { spec.cpus };
        if spec.icount {
            option("-icount", "shift=0");
        } else {
            option("-accel", if kvm { "kvm" } else { "tcg,thread=multi" });
        }
        option("-machine", board);
        option("-cpu", if kvm { "host" } else { emulated_cpu });
        option("-smp", &cpus.to_string());
        option("-m", "3G");
        option("-display", "none");
        option("-kernel", &format!("{image}/vmlinuz"));
        option("-initrd", &format!("{image}/initrd"));
        option(
            "-append",
            &format!("{KERNEL_ARGS} console={console} {}", spec.kernel_args),
        );
        // Writes go to a temporary overlay, which lasts through reboots and resets.
        option(
            "-drive",
            &format!("file={image}/disk.raw,if=virtio,format=raw,snapshot=on"),
        );
        option("-device", "virtio-rng-pci");
        option(
            "-nic",
            &format!("user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22"),
        );
        if let Some(link) = spec.link {
            let (role, port, mac) = match link {
                Link::Listen(port) => ("listen", port, "52:54:00:00:01:01"),
                Link::Connect(port) => ("connect", port, "52:54:00:00:01:02"),
            };
            option(
                "-nic",
                &format!("socket,model=virtio-net-pci,mac={mac},{role}=127.0.0.1:{port}"),
            );
        }
        option("-serial", &format!("file:{dir}/console"));
        option("-monitor", &format!("unix:{dir}/monitor,server,nowait"));
        option("-pidfile", &format!("{dir}/pid"));
        qemu.args(["-nodefaults", "-daemonize"])
            .args(&spec.qemu_args);
        Output::of(&mut qemu, program, &[])
    }

    /// Ends the node and discards what was written to its disk.
    pub fn stop(&self) {
        // The record is absent unless a boot finished.
        let _ = fs::remove_file(self.dir.join("booted"));
        if self.is_running() {
            self.ssh().disconnect();
            self.monitor("quit");
            wait_for("QEMU to exit", || !self.dir.join("pid").exists());
        }
    }

    /// Sends one command to QEMU's monitor.
    pub(crate) fn monitor(&self, command: &str) {
        let send = || {
            let mut monitor = UnixStream::connect(self.dir.join("monitor"))?;
            monitor.set_read_timeout(Some(Duration::from_secs(30)))?;
            writeln!(monitor, "{command}")?;
            // QEMU hangs up once it has read everything, and drops a command if we do so first.
            monitor.shutdown(std::net::Shutdown::Write)?;
            io::copy(&mut monitor, &mut io::sink())
        };
        if let Err(error) = send() {
            assert!(!self.is_running(), "cannot tell QEMU to {command}: {error}");
        }
    }
}

/// Some sandboxes offer `/dev/kvm` on a CPU that cannot run a guest, which then hangs.
fn has_kvm() -> bool {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let mut flags = cpuinfo.split_whitespace();
    let device = File::options().read(true).write(true).open("/dev/kvm");
    device.is_ok() && flags.any(|flag| flag == "vmx" || flag == "svm")
}
