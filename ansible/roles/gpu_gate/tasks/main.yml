---
# Slurm drains a node whose hook is missing, and a gated node without its hooks gives jobs no GPU.
# So all hosts finish each step before any starts the next, and one failure stops them all.
#
# On a busy host, Ansible can lose all the output of a command that ends just as it stops waiting for
# some. So only commands that change nothing are read, and each is run until it has said something.
- name: Bring every host to its state
  any_errors_fatal: true
  block:
    - name: Learn the host's name and package manager
      ansible.builtin.setup:
        gather_subset: ["!all", "!min", pkg_mgr, platform]

    - name: Install the package
      ansible.builtin.include_tasks: install.yml
      when: gpu_gate_state != 'absent'

    # In check mode it may not have been installed.
    - name: See whether gpu-gate is there
      ansible.builtin.stat:
        path: /usr/bin/gpu-gate
        get_checksum: false
        get_mime: false
        get_attributes: false
      register: gpu_gate_binary

    - name: Tell the other hosts what this one is
      ansible.builtin.set_fact:
        gpu_gate_host:
          name: "{{ inventory_hostname }}"
          state: "{{ gpu_gate_state }}"
          node: "{{ gpu_gate_slurm_node or ansible_facts.hostname }}"
          edits_slurm: "{{ gpu_gate_slurm_conf != '' }}"
          loses_package: "{{ gpu_gate_state == 'absent' and gpu_gate_binary.stat.exists }}"

    - name: See that the whole cluster is to lose the hooks
      ansible.builtin.include_tasks: whole_cluster.yml
      vars:
        gpu_gate_needed_states: [absent]
      when: gpu_gate_removes_hooks

    - name: Open the GPUs
      ansible.builtin.include_tasks: open.yml
      when: gpu_gate_state in ['open', 'absent'] and gpu_gate_binary.stat.exists

    - name: Gate the GPUs
      ansible.builtin.include_tasks: gate.yml
      when: gpu_gate_hosts | selectattr('state', 'in', ['audit', 'enforce']) | list != []

    - name: Remove the hooks and the package
      ansible.builtin.include_tasks: remove.yml
      when: gpu_gate_state == 'absent' or gpu_gate_removes_hooks
