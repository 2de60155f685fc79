---
argument_specs:
  main:
    short_description: Install, configure, audit, enforce or remove gpu-gate
    options:
      gpu_gate_state:
        description: What the host should end up as. `installed` leaves the gate as it is.
        choices: [installed, open, audit, enforce, absent]
      gpu_gate_package:
        description: A .deb or .rpm on the Ansible host. If empty, the host's repositories have it.
      gpu_gate_config:
        description: The text of config.toml, without `mode`. If empty, the host's file stays.
      gpu_gate_slurm_conf:
        description: The slurm.conf to add the hooks to on this host. If empty, none is edited.
      gpu_gate_slurm_node:
        description: This host's name in Slurm. By default it is the host name.
