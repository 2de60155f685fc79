---
- name: Have Slurm stop running the hooks
  when: gpu_gate_removes_hooks
  block:
    - name: Take the hooks out of slurm.conf
      ansible.builtin.lineinfile:
        path: "{{ gpu_gate_slurm_conf }}"
        regexp: ^[A-Za-z]+log=/usr/libexec/gpu-gate/[a-z-]+$
        state: absent
      throttle: 1
      when: gpu_gate_host.edits_slurm

    - name: Have Slurm reread slurm.conf
      ansible.builtin.command: scontrol reconfigure
      changed_when: true
      when: gpu_gate_speaks_to_slurm

    # `scontrol reconfigure` returns before the nodes have acted on it. Running jobs go on.
    - name: Restart slurmd where it runs
      ansible.builtin.shell: "! systemctl --quiet is-active slurmd || systemctl restart slurmd"
      changed_when: true

- name: Remove the package
  ansible.builtin.package:
    name: gpu-gate
    state: absent
  when: gpu_gate_host.loses_package

- name: Remove its copy
  ansible.builtin.file:
    path: "{{ gpu_gate_package_copy }}"
    state: absent
  when: gpu_gate_state == 'absent'
