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

fn discovery(root: &tempfile::TempDir) -> Discovery {
    Discovery {
        root: root.path().to_owned(),
        with_amd: false,
        last: None,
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
    let gpus = with_amd.clone().run().unwrap().gpus;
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
                last: Some(last.clone()),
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
fn a_driver_that_hangs_is_given_up_and_is_asked_again_only_once_it_answers() {
    static STUCK: AtomicUsize = AtomicUsize::new(0);
    let root = host(&NVIDIA_HOST);
    let path = root.path().join(FIRST);
    fs::remove_file(&path).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, &path, 0o600.into()).unwrap();
    for timeout in [Duration::ZERO, Duration::from_secs(3600)] {
        let error = discovery(&root).run_within(timeout, &STUCK).unwrap_err();
        assert_eq!(error.message, "the GPU driver does not answer");
    }
    fs::write(&path, NVIDIA_HOST[2].1).unwrap();
    assert!(crate::host::wait_until(Duration::from_secs(60), || STUCK
        .load(Ordering::SeqCst)
        == 0));
}
