---
# What must hold before the role edits slurm.conf.
- name: Look for a future node's slurmd
  ansible.builtin.command:
    argv: [pgrep, --full, "^[^ ]*slurmd( .*)? -[A-Za-z]*F"]
  check_mode: false
  changed_when: false
  register: gpu_gate_future
  failed_when: gpu_gate_future.rc > 1

- name: Stop if there is one
  ansible.builtin.assert:
    that: gpu_gate_future.rc != 0
    fail_msg: >-
      slurm.conf was left alone, because a slurmd with -F loses its jobs when Slurm is reconfigured.
      Unset gpu_gate_slurm_conf, and edit that file as the manual's section on future nodes says.
    quiet: true

- name: List Slurm's nodes
  ansible.builtin.command: sinfo --all --noheader --Node --format=%N
  check_mode: false
  changed_when: false
  register: gpu_gate_nodes
  until: gpu_gate_nodes.stdout + gpu_gate_nodes.stderr != ''
  when: gpu_gate_speaks_to_slurm

- name: Stop unless they are all in this play
  ansible.builtin.assert:
    that: gpu_gate_left_out == []
    fail_msg: >-
      slurm.conf was left alone, because changing it would harm the jobs on {{ gpu_gate_left_out | join(', ') }}.
      Run this on all of Slurm's nodes at once, with gpu_gate_state set to {{ gpu_gate_needed_states | join(' or ') }}.
      Set gpu_gate_slurm_node where a node's name is not its host name.
    quiet: true
  vars:
    gpu_gate_left_out: >-
      {{ gpu_gate_nodes.stdout_lines
         | difference(gpu_gate_hosts | selectattr('state', 'in', gpu_gate_needed_states) | map(attribute='node')) }}
  when: gpu_gate_speaks_to_slurm
