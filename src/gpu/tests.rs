use std::time::Duration;

use super::*;
use crate::policy::inventory::Instance;

const FIRST: &str = "proc/driver/nvidia/gpus/0000:3b:00.0/information";

const NVIDIA_HOST: [(&str, &str); 7] = [
    (
        "proc/devices",
        "Character devices:\n195 nvidia\n239 nvidia-caps-imex-channels\n240 nvidia-caps\n",
    ),
    (
        "proc/driver/nvidia/gpus/0000:af:00.0/information",
        "Model: \t\t L40\nGPU UUID: \t GPU-????????-????\nDevice Minor: \t 0\n",
    ),
    (
        FIRST,
        "Model: \t\t A100\nGPU UUID: \t GPU-7c1e\nDevice Minor: \t 2\n",
    ),
    (
        "proc/driver/nvidia/gpus/0000:01:00.0/information",
        "Model: \t\t T4\nDevice Minor: \t 1\nGPU Excluded:\t Yes\n",
    ),
    (
        "proc/driver/nvidia/capabilities/gpu2/mig/gi1/access",
        "DeviceFileMinor: 282\nDeviceFileMode: 292\n",
    ),
    (
        "proc/driver/nvidia/capabilities/gpu2/mig/gi1/ci0/access",
        "DeviceFileMinor: 283\n",
    ),
    (
        "sys/bus/pci/devices/0000:3b:00.0/drm/renderD129/dev",
        "226:129\n",
    ),
];

fn host(files: &[(&str, &str)]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (path, content) in files {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    root
}

fn discovery(root: &tempfile::TempDir) -> Discovery<'static> {
    Discovery {
        root: root.path().to_owned(),
        with_amd: false,
        last: Inventory::default(),
        is_root: true,
        reader: Reader {
            timeout: Duration::from_secs(3600),
            store: None,
        },
    }
}

fn rediscover(root: &tempfile::TempDir, last: &Inventory) -> Inventory {
    let again = Discovery {
        last: last.clone(),
        ..discovery(root)
    };
    again.run().unwrap()
}

/// Gives each of the NVIDIA cards a new link to its driver.
fn bind(root: &tempfile::TempDir) {
    for address in ["0000:01:00.0", "0000:3b:00.0", "0000:af:00.0"] {
        let directory = root.path().join("sys/bus/pci/devices").join(address);
        fs::create_dir_all(&directory).unwrap();
        std::os::unix::fs::symlink("nvidia", directory.join("new")).unwrap();
        fs::rename(directory.join("new"), directory.join("driver")).unwrap();
    }
}

#[test]
fn nvidia_gpus_come_in_pci_order_with_their_nodes_and_slices() {
    let Inventory {
        gpus, caps_major, ..
    } = discovery(&host(&NVIDIA_HOST)).run().unwrap();
    let found: Vec<_> = gpus
        .iter()
        .map(|gpu| (gpu.model.as_str(), gpu.name(), gpu.device.minor))
        .collect();
    assert_eq!(
        found,
        [
            ("A100", "GPU-7c1e".into(), 2),
            ("L40", "0000:af:00.0".into(), 0)
        ]
    );
    assert_eq!((caps_major, gpus[0].drm[0].minor), (Some(240), 129));
    let slice = &gpus[0].slices[0];
    assert_eq!(
        (slice.instance, slice.caps.map(|cap| cap.minor)),
        (Instance { gi: 1, ci: 0 }, [282, 283])
    );
}

#[test]
fn amd_gpus_count_only_if_the_config_says_so() {
    let root = host(&[
        ("proc/devices", "Character devices:\n"),
        ("sys/bus/pci/drivers/amdgpu/0000:c1:00.0/x", ""),
        (
            "sys/bus/pci/devices/0000:c1:00.0/unique_id",
            "a1b2c3d4e5f60718\n",
        ),
        ("sys/bus/pci/devices/0000:c1:00.0/drm/card1/dev", "226:1\n"),
        (
            "sys/bus/pci/devices/0000:c1:00.0/drm/renderD128/dev",
            "226:128\n",
        ),
    ]);
    assert_eq!(discovery(&root).run().unwrap().gpus, []);
    let with_amd = Discovery {
        with_amd: true,
        ..discovery(&root)
    };
    let gpus = with_amd.run().unwrap().gpus;
    assert_eq!(
        (gpus[0].node(), gpus[0].name(), gpus[0].drm.len()),
        (
            "/dev/dri/renderD128".into(),
            "GPU-a1b2c3d4e5f60718".into(),
            2
        )
    );
    fs::write(
        root.path()
            .join("sys/bus/pci/devices/0000:c1:00.0/drm/card1/dev"),
        "",
    )
    .unwrap();
    assert!(with_amd.run().is_err());
}

#[test]
fn a_file_that_is_empty_or_unreadable_is_an_error_or_keeps_the_last_answer() {
    let last = discovery(&host(&NVIDIA_HOST)).run().unwrap();
    for (file, _) in NVIDIA_HOST {
        for is_empty in [true, false] {
            let root = host(&NVIDIA_HOST);
            let path = root.path().join(file);
            fs::write(&path, "").unwrap();
            if !is_empty {
                fs::remove_file(&path).unwrap();
                fs::create_dir(&path).unwrap();
            }
            let again = Discovery {
                last: last.clone(),
                ..discovery(&root)
            };
            match again.run() {
                Ok(found) => assert_eq!(
                    (found.gpus, found.caps_major),
                    (last.gpus.clone(), Some(240))
                ),
                Err(error) => assert!(file == "proc/devices", "{file}: {error}"),
            }
        }
    }
}

#[test]
fn a_gpu_that_has_never_been_readable_keeps_its_nodes_gated_and_costs_the_others_nothing() {
    let root = host(&NVIDIA_HOST);
    fs::write(root.path().join(FIRST), "").unwrap();
    let mut world = crate::policy::fixtures::world("[[access]]\nusers = 'alice'\ngpus = 'all'");
    world.inventory = discovery(&root).run().unwrap();
    assert_eq!(world.inventory.gpus.len(), 1);
    let rules = crate::policy::rules::Rules::of(&world);
    let alice = crate::policy::verdict::Opener {
        uid: crate::policy::fixtures::ALICE,
        ..Default::default()
    };
    let opens = |major, minor| {
        rules
            .decide(&alice, Device { major, minor }, Duration::ZERO)
            .allowed
    };
    assert_eq!(
        [opens(195, 0), opens(195, 2), opens(226, 129)],
        [true, false, false]
    );
}

#[test]
fn the_driver_is_asked_only_about_a_card_that_is_newly_bound_or_has_no_uuid() {
    let root = host(&NVIDIA_HOST);
    bind(&root);
    let first = discovery(&root).run().unwrap();
    for (file, _) in &NVIDIA_HOST[1..=3] {
        let minor = if *file == FIRST { 7 } else { 0 };
        let text = format!("GPU UUID: \t GPU-new{minor}\nDevice Minor: \t {minor}\n");
        fs::write(root.path().join(file), text).unwrap();
    }
    let names = |found: &Inventory| found.gpus.iter().map(|gpu| gpu.name()).collect::<Vec<_>>();
    let second = rediscover(&root, &first);
    assert_eq!(names(&second), ["GPU-7c1e", "GPU-new0"]);
    bind(&root);
    assert_eq!(
        names(&rediscover(&root, &second)),
        ["GPU-new0", "GPU-new7", "GPU-new0"]
    );
}

#[test]
fn a_card_that_is_bound_anew_and_cannot_be_read_does_not_keep_its_old_minor() {
    let root = host(&NVIDIA_HOST);
    bind(&root);
    let first = discovery(&root).run().unwrap();
    fs::write(root.path().join(FIRST), "").unwrap();
    assert_eq!(rediscover(&root, &first), first);
    bind(&root);
    let second = rediscover(&root, &first);
    assert_eq!((second.gpus.len(), second.unidentified.len()), (1, 1));
    assert_eq!(rediscover(&root, &second), second);
}

#[test]
fn a_driver_that_hangs_is_given_up_and_is_not_asked_again_while_that_reader_lives() {
    let root = host(&NVIDIA_HOST);
    let store = Store::new(root.path(), "boot");
    bind(&root);
    let last = discovery(&root).run().unwrap();
    let (without_uuid, _) = NVIDIA_HOST[1];
    let path = root.path().join(without_uuid);
    fs::remove_file(&path).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, &path, 0o600.into()).unwrap();
    let within = |timeout| {
        let mut discovery = discovery(&root);
        discovery.last = last.clone();
        discovery.reader = Reader {
            timeout,
            store: Some(&store),
        };
        discovery.run().unwrap()
    };
    assert_eq!(within(Duration::ZERO), last);
    assert!(store.stuck_reader().load_if_valid().unwrap().is_some());

    let living = host::process::Process::read(std::process::id()).unwrap();
    store.stuck_reader().overwrite(&living.id).unwrap();
    assert_eq!(within(Duration::from_secs(3600)), last);
}

#[test]
fn an_amd_partition_goes_with_its_card_or_to_nobody() {
    const TOPOLOGY: &str = "sys/class/kfd/kfd/topology/nodes/2/properties";
    let root = host(&[
        ("proc/devices", "Character devices:\n"),
        ("sys/bus/pci/drivers/amdgpu/0001:c1:02.0/x", ""),
        (
            "sys/bus/pci/devices/0001:c1:02.0/drm/renderD128/dev",
            "226:128\n",
        ),
        ("sys/devices/platform/amdgpu_xcp_0/drm/card2/dev", "226:2\n"),
        (
            "sys/devices/platform/amdgpu_xcp_0/drm/renderD129/dev",
            "226:129\n",
        ),
        (
            "sys/devices/platform/amdgpu_xcp.1/drm/renderD130/dev",
            "226:130\n",
        ),
        (
            "sys/devices/platform/simple-framebuffer.0/drm/card0/dev",
            "226:0\n",
        ),
        (
            TOPOLOGY,
            "location_id 49425\ndomain 1\ndrm_render_minor 129\n",
        ),
    ]);
    let mut discovery = discovery(&root);
    discovery.with_amd = true;
    let found = discovery.run().unwrap();
    let minors = |nodes: &[Device]| nodes.iter().map(|node| node.minor).collect::<Vec<_>>();
    assert_eq!(minors(&found.gpus[0].drm), [128, 2, 129]);
    assert_eq!(minors(&found.unused_partitions), [130]);

    // As for a caller who may not open that partition.
    fs::remove_file(root.path().join(TOPOLOGY)).unwrap();
    fs::create_dir(root.path().join(TOPOLOGY)).unwrap();
    discovery.last = found.clone();
    assert_eq!(discovery.run().unwrap(), found);
}
